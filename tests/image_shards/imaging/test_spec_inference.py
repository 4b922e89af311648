import numpy as np
import pytest

from image_shards.formats.example_proto import (
    encode_bytes_feature,
    encode_integers_feature,
    join_example,
)
from image_shards.formats.tfrecord import frame_record
from image_shards.imaging.decode import load_pixels
from image_shards.loading import open_dataset
from tests.image_shards.helpers import (
    convert_and_open,
    create_noise,
    encode_image,
    read_split,
    write_files,
)


def write_records(directory, files):
    records = (
        frame_record(
            join_example(
                encode_bytes_feature("image", data), encode_integers_feature("label", (n % 2,))
            )
        )
        for n, data in enumerate(files)
    )
    return write_files(directory, {"train-0.tfrec": b"".join(records)})


def create_strip_with_marked_ends():
    pixels = np.zeros((256, 1600), np.uint8)
    pixels[:, :20] = pixels[:, -20:] = 255
    return pixels


@pytest.mark.parametrize(
    ("shapes", "options", "expected"),
    [
        ([(30, 40)] * 2, {}, (30, 40)),
        ([(1365, 2048)] * 2, {}, (224, 336)),
        ([(800, 600), (790, 600)], {}, (297, 224)),
        ([(256, 1600)] * 2, {}, (205, 1280)),
        ([(32, 128), (32, 200), (32, 160)], {}, (32, 160)),
        ([(600, 800), (800, 600), (600, 800)], {}, (224, 224)),
        ([(30, 40), (50, 45)], {}, (40, 40)),
        ([(600, 800)] * 2, {"resize": "crop"}, (224, 224)),
        ([(600, 800)] * 2, {"image_size": "16x48"}, (16, 48)),
    ],
)
def test_stored_size(tmp_path, shapes, options, expected):
    files = {f"{n}/x.png": np.full(shape, n, np.uint8) for n, shape in enumerate(shapes)}
    image = convert_and_open(write_files(tmp_path, files), **options).image
    assert (image.height, image.width) == expected


def test_masks_of_slightly_different_sizes_keep_their_aspect_ratio(tmp_path):
    files = {
        f"{kind}/{n}.png": np.full((375, 1241 + n), n, np.uint8)
        for kind in ("images", "masks")
        for n in range(2)
    }
    image = convert_and_open(write_files(tmp_path, files)).image
    assert (image.height, image.width) == (155, 512)


@pytest.mark.parametrize("options", [{}, {"image_size": 128}])
def test_default_resize_keeps_the_whole_image(tmp_path, options):
    source = write_files(
        tmp_path, dict.fromkeys(["a/1.png", "b/2.png"], create_strip_with_marked_ends())
    )
    pixels, _ = read_split(convert_and_open(source, **options), "train")["a/1.png"]
    assert (pixels[:, [0, -1]] == 255).all()


def test_external_records_keep_the_whole_image_and_its_aspect_ratio(tmp_path):
    data = encode_image(create_strip_with_marked_ends())
    directory = write_records(tmp_path, [data] * 2)
    pixels = load_pixels(data, open_dataset(directory).image)
    assert pixels.shape == (205, 1280, 1)
    assert (pixels[:, [0, -1]] == 255).all()
    assert load_pixels(data, open_dataset(directory, resize="crop").image).max() == 0


def test_external_records_keep_color_that_the_sample_lacks(tmp_path):
    files = [encode_image(create_noise(n, (8, 8))) for n in range(40)]
    assert open_dataset(write_records(tmp_path / "gray", files)).image.channels == 1
    directory = write_records(tmp_path / "mixed", [*files, encode_image(create_noise(0))])
    assert open_dataset(directory).image.channels == 3


def test_external_records_get_an_intensity_range_from_all_images(tmp_path):
    files = [
        encode_image(create_noise(n, (8, 8)).astype(np.uint16) * (4 if n < 39 else 16))
        for n in range(40)
    ]
    directory = write_records(tmp_path, files)
    assert open_dataset(directory).image.intensity_range == (0, 4095)
    assert open_dataset(directory).image.intensity_range == (0, 4095)  # From the cache.
