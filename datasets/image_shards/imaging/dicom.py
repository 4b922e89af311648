"""Decodes DICOM files as a viewer displays them."""

import io
import re
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from image_shards.errors import ImageDecodeError

_FIRST_TAG = re.compile(rb"[\x02\x08]\0[\0-\x16]\0")


def is_dicom(data: bytes) -> bool:
    """Returns whether `data` has DICOM's preamble or, as older files do, its first tag."""
    return data[128:132] == b"DICM" or _FIRST_TAG.match(data) is not None


def decode_dicom(data: bytes, max_pixels: int) -> Image.Image:
    """Applies the rescaling, the first window and the MONOCHROME1 inversion of a DICOM file.

    Returns:
        An 8-bit gray or RGB image. A gray file with no window and more than 8 bits, or with
        rescaling, gives a float image, so that one intensity range is measured for all files.

    Raises:
        ImageDecodeError: The file is corrupt, has several frames or more than `max_pixels` pixels,
            or needs a decompression plugin.
    """
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):  # Of tags that violate the standard.
            dataset = pydicom.dcmread(io.BytesIO(data), force=True)
            if "TransferSyntaxUID" not in dataset.file_meta:  # The standard's default.
                dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
            if (frame_count := int(dataset.get("NumberOfFrames") or 1)) > 1:
                raise ValueError(f"it has {frame_count} frames; save each as its own file")
            if dataset.get("Rows", 0) * dataset.get("Columns", 0) > max_pixels:
                raise ValueError(f"it has more than the limit of {max_pixels:,} pixels")
            return Image.fromarray(_convert_for_display(dataset))
    except Exception as error:  # pydicom raises many types.
        raise ImageDecodeError(f"unreadable DICOM: {' '.join(str(error).split())}") from None


def _convert_for_display(dataset: Any) -> NDArray[Any]:
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
    from pydicom.pixels.utils import pixel_array

    values: NDArray[Any] = pixel_array(dataset)
    interpretation, bit_count = dataset.PhotometricInterpretation, dataset.get("BitsStored", 32)
    if interpretation == "PALETTE COLOR":
        values = apply_color_lut(values, dataset)[..., :3]
        bit_count = 16 if values.max() > 255 else 8
    if values.ndim == 3:
        return np.asarray(values >> max(0, bit_count - 8), np.uint8)
    is_signed, is_inverted = values.dtype.kind == "i", interpretation == "MONOCHROME1"
    values = apply_modality_lut(values, dataset)
    if (brightness := _apply_window(values, dataset)) is not None:
        return np.asarray(np.rint(255 * (1 - brightness if is_inverted else brightness)), np.uint8)
    if is_inverted:  # Mirrors the values within the range that the stored bits can represent.
        limits = np.array([0, 2**bit_count - 1]) - is_signed * 2 ** (bit_count - 1)
        values = (apply_modality_lut(limits, dataset).sum() - values).astype(values.dtype)
    return values if values.dtype == np.uint8 else values.astype(np.float32)


def _apply_window(values: NDArray[Any], dataset: Any) -> NDArray[Any] | None:
    """Returns the brightness from 0 to 1 under the first window or VOI LUT; None without either."""
    from pydicom.pixels.processing import apply_voi_lut, apply_windowing

    has_lut = bool(dataset.get("VOILUTSequence"))
    if not has_lut and not (dataset.get("WindowWidth") and dataset.get("WindowCenter") is not None):
        return None
    if has_lut:
        bit_count = dataset.VOILUTSequence[0].LUTDescriptor[2]
        levels = apply_voi_lut(np.rint(values).astype(np.int64), dataset)
        return np.asarray(np.clip(levels / (2**bit_count - 1), 0, 1))
    # pydicom's output range depends on several tags, and is reached far outside the window.
    levels = apply_windowing(np.append(values, [-1e12, 1e12]), dataset)
    black, white = levels[-2:]
    return np.asarray((levels[:-2] - black) / (white - black)).reshape(values.shape)
