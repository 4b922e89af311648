import os
from itertools import islice

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardline
from image_shards import storage
from image_shards.errors import UserError
from tests.pipeline import helpers


def read_ids(*arguments, batch_count=None, **options):
    batches = shardline.load_batches(*arguments, fields=["id"], **options)
    return [name for batch in islice(batches, batch_count) for name in batch["id"]]


def test_batches_hold_the_examples_that_tfds_reads(shards):
    rows = tfds.as_numpy(tfds.builder_from_directory(shards).as_dataset("train"))
    expected = {row["id"].decode(): (row["image"], row["label"]) for row in rows}
    batches = list(shardline.load_batches(shards, batch_size=64, fields=("id", "image", "label")))
    assert [len(batch["id"]) for batch in batches] == [64, 64, 22]
    actual = {
        name: (image, label)
        for batch in batches
        for name, image, label in zip(batch["id"], batch["image"], batch["label"], strict=True)
    }
    np.testing.assert_equal(actual, expected)


def test_only_train_is_shuffled_by_default(shards):
    assert read_ids(shards, "test") == read_ids(shards, "test", shuffle=False)
    assert read_ids(shards, "test") != read_ids(shards, "test", shuffle=True)
    assert read_ids(shards) == read_ids(shards, shuffle=True) != read_ids(shards, seed=1)


def test_repeated_batches_are_full_and_span_epochs(shards):
    assert read_ids(shards, "test", 9, repeat=True, batch_count=7) == read_ids(shards, "test") * 3
    ids = read_ids(shards, batch_size=100, repeat=True, batch_count=3)
    assert sorted(ids[:150]) == sorted(ids[150:]) and ids[:150] != ids[150:]


def test_hosts_get_disjoint_parts(shards):
    parts = [read_ids(shards, host_index=index, host_count=2) for index in range(2)]
    assert sorted(parts[0] + parts[1]) == sorted(read_ids(shards))


@pytest.mark.parametrize(("image_size", "shape"), [(8, (8, 8)), ("6x10", (6, 10))])
def test_image_size_resizes_stored_images(shards, image_size, shape):
    batch = next(shardline.load_batches(shards, "test", image_size=image_size))
    assert (set(batch), batch["image"].shape) == ({"image", "label"}, (21, *shape, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "val"}, "Choose from: train, validation, test"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"fields": ["mask"]}, "Unknown field 'mask'"),
        ({"host_index": 2, "host_count": 2}, "host_index must be at least 0 and at most 1"),
        ({"host_count": 2.0}, "host_count must be of type int"),
        ({"image_size": "8x"}, "must be N or HxW"),
        ({"image_size": 0}, "image_size must be at least 1"),
        ({"seed": None}, "seed must be an integer"),
        ({"epochs": 3}, "Unknown option 'epochs'"),
    ],
)
def test_invalid_arguments_are_rejected_at_the_call(shards, options, message):
    with pytest.raises(UserError, match=message):
        shardline.load_batches(shards, **options)


def test_arguments_may_be_numpy_integers_and_one_field(shards):
    (batch,) = shardline.load_batches(
        shards, "test", np.int32(2**20), fields="image", image_size=224
    )
    assert {name: array.shape for name, array in batch.items()} == {"image": (21, 224, 224, 3)}


def test_iterator_inherited_by_a_fork_raises_instead_of_hanging(shards, monkeypatch):
    next(batches := shardline.load_batches(shards, batch_size=8))
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(UserError, match="started in another process"):
            next(batches)


def test_damaged_cached_copy_is_fetched_again(shards, gcs):
    gcs.put_directory("gs://bucket/shards", shards)
    expected = read_ids("gs://bucket/shards")
    (copy,) = (storage.get_cache_directory() / "shards").iterdir()
    copy.write_bytes(copy.read_bytes()[:1000])
    assert read_ids("gs://bucket/shards") == expected


def test_unusable_cache_directory_streams_through_memory(shards, gcs, tmp_path, monkeypatch):
    gcs.put_directory("gs://bucket/shards", shards)
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHARDLINE_CACHE", str(tmp_path / "file/cache"))
    assert read_ids("gs://bucket/shards", "test") == read_ids(shards, "test")


def test_no_framework_is_imported(shards):
    script = (
        "import shardline, sys; batches = shardline.load_batches(sys.argv[1], repeat=True); "
        "next(batches); print({'tensorflow', 'jax', 'keras', 'torch'} & set(sys.modules))"
    )
    assert helpers.wait_for_output(helpers.start_python("-c", script, shards)) == "set()\n"


def test_every_public_name_is_a_function():
    assert [getattr(shardline, name).__name__ for name in shardline.__all__] == shardline.__all__
