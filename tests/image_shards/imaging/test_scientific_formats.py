import io
import struct

import numpy as np
import pydicom
import pytest
from PIL import Image

from image_shards.errors import ImageDecodeError
from image_shards.imaging.decode import load_deep_image, load_image
from tests.image_shards.helpers import (
    convert_and_open,
    create_noise,
    encode_image,
    read_split,
    write_files,
)

VALUES = np.uint16([[0, 1000], [1100, 4095]])


def encode_dicom(values, interpretation="MONOCHROME2", bit_count=12, **tags):
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(values, interpretation, bit_count)
    dataset.update({"SOPClassUID": pydicom.uid.CTImageStorage, **tags})
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


@pytest.mark.parametrize("interpretation", ["MONOCHROME2", "MONOCHROME1"])
def test_rescaling_window_and_inversion_are_applied(interpretation):
    tags = {"RescaleSlope": 2, "RescaleIntercept": -2000, "WindowCenter": 40, "WindowWidth": 400}
    # The linear window function of DICOM PS3.3, C.11.2.1.2.
    expected = np.clip((VALUES * 2.0 - 2000 - 39.5) / 399 + 0.5, 0, 1)
    expected = 1 - expected if interpretation == "MONOCHROME1" else expected
    pixels = load_image(encode_dicom(VALUES, interpretation, **tags)).pixels
    assert np.array_equal(pixels, np.rint(255 * expected))


def test_file_without_window_is_left_to_the_intensity_range():
    assert np.array_equal(
        load_deep_image(encode_dicom(VALUES, "MONOCHROME1")).values, 4095 - VALUES
    )


def test_multi_frame_file_is_rejected_by_name():
    with pytest.raises(ImageDecodeError, match="DICOM: it has 3 frames"):
        load_image(encode_dicom(np.stack([VALUES] * 3)))


def test_dicom_files_are_found_by_extension_or_content(tmp_path):
    names = ["a/1.dcm", "a/IM0001", "b/1.2.840.113619.2.55"]
    files = {name: encode_dicom(create_noise(name, (8, 8)), bit_count=8) for name in names}
    examples = read_split(convert_and_open(write_files(tmp_path, files)), "train")
    for name in names:
        assert np.array_equal(examples[name][0][..., 0], create_noise(name, (8, 8)))


def test_tiff_with_13_bands_is_rejected_by_name():
    data = encode_image(create_noise(0), "TIFF")
    samples_per_pixel = struct.pack("<HHI", 277, 3, 1)
    with pytest.raises(ImageDecodeError, match="TIFF with 13 bands"):
        load_image(data.replace(samples_per_pixel + b"\3", samples_per_pixel + b"\x0d"))


def test_infrared_band_tagged_as_alpha_leaves_the_colors_unchanged():
    pixels = create_noise(0, (8, 8, 4)) // 2 + 20
    data = encode_image(Image.fromarray(pixels), "TIFF")
    assert np.array_equal(load_image(data).pixels, pixels[..., :3])


def test_dicom_without_preamble_is_decoded():
    assert np.array_equal(load_deep_image(encode_dicom(VALUES)[132:]).values, VALUES)
