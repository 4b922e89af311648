import io
import shutil
import tarfile
import zipfile

import pytest

from image_shards.errors import UserError
from image_shards.sources import archives
from tests.image_shards.helpers import (
    convert_and_open,
    create_noise,
    encode_image,
    read_labels,
    read_split,
    write_files,
)

NAMES = ["pets/cat/1.png", "pets/chien é/1.png", f"pets/cat/{'deep/' * 25}2.png"]


def assert_contains_source_files(dataset):
    stored = read_split(dataset, "train")
    assert {name: label for name, (_, label) in stored.items()} == {
        n: n.split("/")[1] for n in NAMES
    }
    assert all((pixels == create_noise(name)).all() for name, (pixels, _) in stored.items())


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archive_gives_the_same_examples_as_its_directory(tmp_path, kind):
    directory = write_files(tmp_path / "source", [*NAMES, "__MACOSX/pets/cat/1.png"])
    assert_contains_source_files(
        convert_and_open(shutil.make_archive(tmp_path / "pets", kind, directory))
    )


@pytest.mark.parametrize("dialect", [tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_gnu_and_ustar_formats_are_read(tmp_path, dialect):
    with tarfile.open(tmp_path / "pets.tar", "w", format=dialect) as archive:
        archive.add(write_files(tmp_path / "source", NAMES), ".")
    assert_contains_source_files(convert_and_open(tmp_path / "pets.tar"))


def test_sibling_archives_are_splits(tmp_path):
    for split, names in (("train", ["a/1.png", "b/1.png"]), ("test", ["test/1.png"])):
        shutil.make_archive(
            tmp_path / "source" / split, "zip", write_files(tmp_path / split, names)
        )
    assert read_labels(convert_and_open(tmp_path / "source")) == {
        "train": {"train/a/1.png": "a", "train/b/1.png": "b"},
        "test": {"test/1.png": None},
    }


def test_members_and_links_outside_the_archive_are_ignored(tmp_path):
    write_files(tmp_path, ["secret.png"])
    data = encode_image(create_noise(0))
    with tarfile.open(tmp_path / "pets.tar", "w") as archive:
        for name in ("a/1.png", "b/1.png", "../escaped.png", "a/../../escaped.png"):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE):
            link = tarfile.TarInfo("a/link.png")
            link.type, link.linkname = kind, str(tmp_path / "secret.png")
            archive.addfile(link)
    assert read_labels(convert_and_open(tmp_path / "pets.tar")) == {
        "train": {"a/1.png": "a", "b/1.png": "b"}
    }
    assert not list(tmp_path.parent.glob("**/escaped.png"))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_truncated_archive_is_rejected(tmp_path, kind):
    path = shutil.make_archive(tmp_path / "pets", kind, write_files(tmp_path / "source", NAMES))
    with open(path, "r+b") as file:
        file.truncate(file.seek(0, 2) // 2)
    with pytest.raises(UserError, match="corrupt or truncated"):
        convert_and_open(path)


def test_corrupt_zip_member_is_reported_as_a_bad_image(tmp_path):
    data = encode_image(create_noise(0), "BMP")
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        archive.writestr("a/1.bmp", data)
        archive.writestr("b/1.png", encode_image(create_noise(1)))
    write_files(
        tmp_path, {"pets.zip": (tmp_path / "pets.zip").read_bytes().replace(data[-8:], bytes(8))}
    )
    with pytest.raises(UserError, match=r"a/1\.bmp: unreadable: damaged in the archive"):
        convert_and_open(tmp_path / "pets.zip")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_archive_above_the_expansion_limit_is_rejected(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 10**6)
    directory = write_files(tmp_path / "source", {"a/1.png": bytes(2 * 10**6)})
    with pytest.raises(UserError, match="200 times its size"):
        convert_and_open(shutil.make_archive(tmp_path / "bomb", kind, directory))
