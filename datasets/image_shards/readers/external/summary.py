"""What a scan finds in one TFRecord file, and how that file's pixel features are then read."""

from typing import NotRequired

import numpy as np

from image_shards.formats.example_proto import Features
from image_shards.imaging.encode import encode_portable_map
from image_shards.readers.external import raw_pixels
from image_shards.readers.external.feature_keys import FeatureKeys
from image_shards.sources.file_listing import looks_like_image


class FileSummary(FeatureKeys):
    """The first four keys are hashed into the fingerprint. An empty file has no feature keys."""

    examples: int
    width: int  # The number of label values in a record.
    texts: dict[str, str]  # Each integer label, with its class name or the empty string.
    digest: str
    is_compressed: bool
    needs_transcoding: bool  # Whether its pixels have a format that the loader cannot decode.
    shapes: list[list[int]]  # Up to two distinct shapes of raw images, or of images with masks.
    mask_values: list[int]  # 0xRRGGBB.
    label_range: NotRequired[list[float]]  # The minimum and maximum, unless all are NaN.
    has_float_labels: NotRequired[bool]
    has_fractions: NotRequired[bool]
    raw_dtype: NotRequired[str]  # Present if the images are not encoded.
    is_planar: NotRequired[bool]


def read_image_file(features: Features, summary: FileSummary) -> bytes:
    """Returns a record's image as the content of an image file."""
    key = summary["image_key"]
    if "raw_dtype" not in summary:
        return bytes(features[key][0])
    pixels = raw_pixels.parse_raw_pixels(features, key, summary["raw_dtype"])
    if summary["is_planar"]:
        pixels = raw_pixels.convert_from_planar(pixels)
    return raw_pixels.encode_raw_pixels(pixels)


def read_mask_file(features: Features, key: str, image_size: tuple[int, int]) -> bytes:
    """Returns a record's mask as the content of an image file."""
    if isinstance(value := features[key][0], bytes) and looks_like_image(value):
        return value
    values = raw_pixels.parse_raw_pixels(features, key, mask_size=image_size)
    if ((indices := values.astype(np.uint8)) != values).any():
        raise ValueError(f"the values of its mask {key!r} are not integers from 0 to 255")
    return encode_portable_map(indices)
