"""Creates small sources, and reads converted datasets without the product's decoders."""

import io
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from image_shards.convert import convert
from image_shards.formats.example_proto import parse_example
from image_shards.formats.tfrecord import read_records
from image_shards.inspection.summary import describe_dataset
from image_shards.loading import open_dataset


def create_noise(seed, shape=(8, 8, 3)):
    """Returns random uint8 pixels. `seed` may be any value with a stable repr."""
    return np.random.default_rng(zlib.crc32(ascii(seed).encode())).integers(0, 256, shape, np.uint8)


def encode_image(image, image_format="PNG", **save_options):
    """Returns the file content of a Pillow image or an array."""
    stream = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(stream, image_format, **save_options)
    return stream.getvalue()


def create_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def write_files(directory, files):
    """`files` maps names to text, bytes or pixels. In a list, each name gets random pixels."""
    if not isinstance(files, dict):
        files = {name: create_noise(name) for name in files}
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content.encode() if isinstance(content, str) else content
        path.write_bytes(content if isinstance(content, bytes) else encode_image(content))
    return str(directory)


def read_split(dataset, split_name):
    """Maps each id to its pixels and target, in stored order.

    The target is a class name, a set of them, a tuple of floats, a mask, or None if unknown.
    """
    examples, size = {}, (dataset.image.height, dataset.image.width)
    for shard in dataset.splits[split_name].shards:
        for features in map(parse_example, read_records(shard.path)):
            arrays = {
                key: np.frombuffer(features[key][0], np.uint8)
                if shard.layout.image_encoding == "raw"
                else np.asarray(Image.open(io.BytesIO(features[key][0])))
                for key in {"image", "mask"} & features.keys()
            }
            if "mask" in arrays:
                target = arrays["mask"].reshape(size)
            elif shard.layout.label_dtype == "float32":
                target = None if np.isnan(features["label"]).all() else tuple(features["label"])
            elif -1 in features["label"]:
                target = None
            elif dataset.task == "multi_label":
                target = {dataset.classes[index] for index in np.flatnonzero(features["label"])}
            else:
                target = dataset.classes[features["label"][0]]
            example_id = features["id"][0].decode()
            assert example_id not in examples
            examples[example_id] = arrays["image"].reshape(*size, -1), target
    return examples


def convert_and_open(source, **options):
    """Returns the converted dataset. `validation_fraction` defaults to 0."""
    return open_dataset(convert(str(source), **{"validation_fraction": 0, **options}))


def read_labels(dataset):
    """Maps each split name to a dictionary from id to target."""
    return {
        split_name: {key: target for key, (_, target) in read_split(dataset, split_name).items()}
        for split_name in dataset.splits
    }


def get_findings(dataset):
    return describe_dataset(dataset)["audit"]["findings"]
