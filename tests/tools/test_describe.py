import json
from pathlib import Path

import pytest
from PIL import Image

from image_shards.convert import convert
from image_shards.errors import UserError
from tests.image_shards.helpers import write_files
from tools.describe import describe


@pytest.fixture
def data(tmp_path):
    colors = {"red": (250, 0, 0), "blue": (0, 0, 250)}
    files = {
        f"{c}/{n}.png": Image.new("RGB", (8 + n, 8), colors[c]) for c in colors for n in range(10)
    }
    return convert(write_files(tmp_path / "in", files))


def test_json_has_classes_counts_and_the_audit(data):
    description = json.loads(json.dumps(describe(data, json=True, verify=True)))
    assert (description["classes"], description["verified"]) == (["blue", "red"], 20)
    assert description["splits"]["train"].items() >= {"examples": 18, "shards": 1}.items()
    assert description["audit"]["class_balance"]["validation"] == {"blue": 1, "red": 1}


def test_verify_detects_flipped_bit(data):
    shard = next(Path(data).glob("train-*"))
    content = bytearray(shard.read_bytes())
    content[100] ^= 1
    shard.write_bytes(content)
    assert "18 examples" in describe(data)
    with pytest.raises(UserError, match=f"{shard.name} is damaged: record 1 fails its checksum"):
        describe(data, verify=True)


def test_verify_detects_wrong_record_count(data):
    manifest = next(Path(data).glob("shardline-*"))
    manifest.write_text(manifest.read_text().replace('"examples": 18', '"examples": 19'))
    with pytest.raises(UserError, match="has 18 records, but the metadata specifies 19"):
        describe(data, verify=True)


def test_preview_shows_images_of_each_class(data, tmp_path):
    describe(data, preview=str(tmp_path / "grid.png"))
    with Image.open(tmp_path / "grid.png") as grid:
        cell_colors = {grid.getpixel((64 + 128 * column, 64)) for column in range(8)}
    assert cell_colors == {(250, 0, 0), (0, 0, 250)}
