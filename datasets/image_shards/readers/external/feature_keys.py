"""Infers which features of a record hold its image, its id, and its labels or mask."""

import re
from typing import NotRequired, TypedDict

from image_shards.dataset import RecordOptions
from image_shards.errors import UserError
from image_shards.formats.example_proto import Features
from image_shards.readers.external.raw_pixels import is_shape_key
from image_shards.sources.file_listing import looks_like_image
from image_shards.utils.text import format_truncated_list

IMAGENET_LABEL_KEY, IMAGENET_TEXT_KEY = "image/class/label", "image/class/text"
_LABEL_KEYS = (IMAGENET_LABEL_KEY, "label", "target", "class", "labels", "class_id", "category")
_ID_KEYS = ("id", "image_name", "image_id", "image/filename", "filename", "file_name", "name")
_ID_KEY = re.compile(r"(?i)(?<!patient)(?<!patient_)id$")
_METADATA_KEY = re.compile(r"(?i)(^|[/_])(height|width|channels|depth|id|index|patient_?id)$")
# The Object Detection API stores a mask for each instance under `image/object/mask`.
_MASK_KEY = re.compile(r"(?i)^(?!.*object).*(mask|segment|annot|label|target|(^|[/_])(seg|gt)\b)")
_PIXEL_SIZES = (1, 2, 3, 4, 12)  # In bytes or in list elements.
_MIN_RAW_LENGTH = 64  # Shorter features are ids, format names or label vectors.


class FeatureKeys(TypedDict):
    """These key names, except those that are optional, are hashed into the fingerprint."""

    image_key: str
    id_key: str | None
    id_is_integer: bool
    label_keys: list[str]
    mask_key: NotRequired[str]
    unused_mask_key: NotRequired[str]  # A mask in records whose labels take precedence.


def infer_feature_keys(
    features: Features, options: RecordOptions, path: str, is_regression: bool
) -> FeatureKeys:
    """Infers from the first record of `path` the keys that `options` leaves open.

    Raises:
        UserError: The image is ambiguous, or a key in `options` has the wrong type.
    """
    types = {key: type(values[0]) for key, values in sorted(features.items()) if values}
    listing = f"Its features are {format_truncated_list(types, 30)}"
    encoded_keys = [k for k in types if types[k] is bytes and looks_like_image(features[k][0])]
    image_key = options.get("image_key") or _infer_image_key(features, encoded_keys)
    if image_key not in types:
        raise UserError(
            f"Cannot tell which feature of {path} is the image. {listing}; choose with --image_key."
        )
    is_raw = image_key not in encoded_keys
    # A list of numbers is a label vector, unless it has a value for each pixel of a raw image.
    pixel_counts = {_get_length(features[image_key]) / size for size in _PIXEL_SIZES if is_raw}
    mask_keys = [
        key
        for key in types
        if key != image_key
        and _get_length(features[key]) >= _MIN_RAW_LENGTH
        and (types[key] is bytes or len(features[key]) in pixel_counts)
    ]
    text_keys = [key for key in types if types[key] is bytes and key not in encoded_keys]
    id_key = options.get("id_key") or next(
        (key for key in _ID_KEYS if types.get(key) in (bytes, int)),
        next(filter(_ID_KEY.search, text_keys), None),
    )
    if id_key and types.get(id_key) not in (bytes, int):
        raise UserError(f"--id_key: {path} has no text or integer feature {id_key!r}. {listing}.")
    keys = FeatureKeys(
        image_key=image_key,
        id_key=id_key,
        id_is_integer=types.get(id_key or "") is int,
        label_keys=[],
    )
    numeric_keys = [k for k in types if types[k] is not bytes and k not in (id_key, image_key)]
    named_masks = [k for k in mask_keys if _is_mask_name(k)]
    if "label_key" in options:
        label_keys = [key for key in options["label_key"] if key in types]
    else:
        label_keys = [key for key in _LABEL_KEYS if key in types][:1] or named_masks[:1]
        label_keys = label_keys or [
            key
            for key in numeric_keys
            if (types[key] is int or is_regression)
            and not _METADATA_KEY.search(key)
            and not (is_raw and is_shape_key(key))
        ]
    if len(label_keys) == 1 and label_keys[0] in mask_keys:
        keys["mask_key"] = label_keys[0]
        return keys
    if not set(label_keys) <= set(numeric_keys):
        raise UserError(
            f"The label {format_truncated_list(label_keys)} in {path} is neither numeric nor a "
            f"mask. {listing}; choose with --label_key."
        )
    keys["label_keys"] = label_keys
    if named_masks and "label_key" not in options:
        keys["unused_mask_key"] = named_masks[0]
    return keys


def _infer_image_key(features: Features, encoded_keys: list[str]) -> str | None:
    candidates = [key for key in encoded_keys if not _is_mask_name(key)]
    if len(candidates) > 1:
        return next((key for key in candidates if key in ("image", "image/encoded")), None)
    if candidates:
        return candidates[0]
    lengths = {
        key: length
        for key, values in sorted(features.items())
        if not _is_mask_name(key) and (length := _get_length(values)) >= _MIN_RAW_LENGTH
    }
    if len(encoded_keys) == 1 and max(lengths.values(), default=0) < 4 * _MIN_RAW_LENGTH:
        return encoded_keys[0]
    return max(lengths, key=lengths.__getitem__, default=None)


def _is_mask_name(key: str) -> bool:
    return bool(_MASK_KEY.search(key)) and not re.search(r"(?i)(name|path|file|text|rle)s?$", key)


def _get_length(values: list[object]) -> int:
    return len(values[0]) if values and isinstance(values[0], bytes) else len(values)
