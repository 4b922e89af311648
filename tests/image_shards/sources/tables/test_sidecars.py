import shutil

import pytest

from image_shards.errors import UserError
from tests.image_shards.helpers import convert_and_open, create_noise, read_labels, write_files


def write_shards(directory, extension, template):
    for index, shard in enumerate(["train-0000", "train-0001", "val-0000"]):
        for n in (2 * index, 2 * index + 1):
            files = {f"k{n}.png": create_noise(n), f"k{n}.{extension}": template % "xy"[n % 2]}
            write_files(directory / shard, files)
        shutil.make_archive(directory / "source" / shard, "tar", directory / shard)
    return directory / "source"


@pytest.mark.parametrize(
    ("extension", "template", "options"),
    [
        ("cls", "%s\n", {}),
        ("json", '{"label": "%s", "width": 8}', {}),
        ("txt", "%s", {"label_column": "txt"}),
    ],
)
def test_webdataset_members_give_the_labels(tmp_path, extension, template, options):
    labels = read_labels(convert_and_open(write_shards(tmp_path, extension, template), **options))
    assert labels["validation"] == {"val-0000/k4.png": "x", "val-0000/k5.png": "y"}
    assert [labels["train"][name] for name in sorted(labels["train"])] == list("xyxy")


def test_shard_names_are_never_classes(tmp_path):
    for n in range(2):
        directory = write_files(tmp_path / str(n), [f"k{n}.png"])
        shutil.make_archive(tmp_path / "source" / f"plants-00000{n}", "tar", directory)
    with pytest.raises(UserError, match="numbered shards, not classes"):
        convert_and_open(tmp_path / "source")
