import weakref

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from image_shards.convert import convert
from image_shards.errors import UserError
from image_shards.loading import open_dataset
from tests.image_shards.helpers import (
    create_noise,
    encode_image,
    read_labels,
    read_split,
    write_files,
)

IMAGES, LABELS = create_noise(0, (4, 8, 8, 3)), np.array(["x", "y", "y", "x"])
SOURCES = {
    "arrays": lambda: (IMAGES, LABELS),
    "channels first": lambda: (IMAGES.transpose(0, 3, 1, 2) / 255, list(LABELS)),
    "generator of pairs": lambda: zip(map(Image.fromarray, IMAGES), LABELS, strict=True),
    "dictionaries": lambda: [
        {"picture": {"bytes": encode_image(image)}, "label": label, "size": 8}
        for image, label in zip(IMAGES, LABELS, strict=True)
    ],
    "Arrow table": lambda: pa.table({"image": list(map(encode_image, IMAGES)), "y": LABELS}),
}


def convert_objects(data, **options):
    return open_dataset(convert(data, validation_fraction=0, workers=1, **options))


@pytest.mark.parametrize("kind", SOURCES)
def test_python_objects_give_their_pixels_and_labels(kind):
    examples = read_split(convert_objects(SOURCES[kind]()), "train")
    pixels, labels = zip(*(examples[f"data/{n + 1}"] for n in range(4)), strict=True)
    assert np.array_equal(pixels, IMAGES)
    assert list(labels) == list(LABELS)


def test_splits_paths_and_masks(tmp_path):
    paths = [f"{write_files(tmp_path, [name])}/{name}" for name in ("a.png", "b.png")]
    dataset = convert_objects({"train": {"file": paths, "tags": [["x", "y"], []]}, "test": IMAGES})
    assert read_labels(dataset)["train"] == {"train/1": {"x", "y"}, "train/2": set()}
    assert dataset.splits["test"].example_count == 4
    masks = IMAGES[..., 0] % 3
    assert np.array_equal(
        read_labels(convert_objects((IMAGES, masks)))["train"]["data/2"], masks[1]
    )


def test_vector_targets_become_regression_columns():
    dataset = convert_objects((IMAGES, np.arange(8).reshape(4, 2) / 2), task="regression")
    assert (dataset.task, dataset.classes) == ("regression", ("label_0", "label_1"))


def test_iterated_images_are_not_retained():
    references = []

    def generate_examples():
        for n in range(8):
            assert sum(reference() is not None for reference in references) <= 3
            references.append(weakref.ref(image := create_noise(n)))
            yield image, n % 2

    assert convert_objects(generate_examples()).splits["train"].example_count == 8


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IMAGES, LABELS[1:]), "one length"),
        ([], "no examples"),
        (7, "not int"),
        ([(IMAGES[0], 0), (None, 1)], "Example 1 of data has an image of type NoneType"),
        ((np.zeros((2, 16, 16, 13)), [0, 1]), "13 bands"),
    ],
)
def test_invalid_objects_are_rejected(data, message):
    with pytest.raises(UserError, match=message):
        convert_objects(data)
