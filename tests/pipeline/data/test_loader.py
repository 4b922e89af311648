import io
import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from image_shards import storage
from image_shards.dataset import VOID, ImageSpec, RecordLayout, Shard, Split
from image_shards.errors import DamagedShardError, TransientError
from image_shards.imaging.decode import load_pixels
from image_shards.readers import memory_map, record_index
from pipeline.data import decode_cache, ordering, read_pool, sources
from pipeline.data import loader as loader_module
from pipeline.data.loader import Loader
from pipeline.data.tf_data import create_pod_dataset
from tests.image_shards.readers.external.helpers import encode_records
from tests.pipeline import helpers

EXAMPLE_COUNT = 600


def create_numbered_dataset(directory, shard_count, side=2):
    """Each example's label is its index, and each of its pixels that index's last byte."""
    images = (
        np.arange(EXAMPLE_COUNT)
        .astype(np.uint8)
        .repeat(side**2)
        .reshape(EXAMPLE_COUNT, side, side, 1)
    )
    return helpers.create_array_dataset(
        directory, images, np.arange(EXAMPLE_COUNT), EXAMPLE_COUNT, shards=shard_count
    )


@pytest.fixture(scope="module")
def numbered_dataset(tmp_path_factory):
    return create_numbered_dataset(tmp_path_factory.mktemp("numbered_dataset"), 3)


def get_labels(batches):
    images, labels = (np.concatenate([b[name] for b in batches]) for name in ("image", "label"))
    assert (images.dtype, labels.dtype) == (np.uint8, np.int32)
    assert (images == (labels % 256)[:, None, None, None]).all()
    return labels.tolist()


def read_training_order(
    dataset, count, *, seed=0, offset=0, device_bytes=0, hosts=(0, 1), use_windows=False
):
    loader = Loader(dataset, "train", dataset.image, *hosts)
    source = loader.create_training_input(seed, offset, offset + count, device_bytes, use_windows)
    batches = list(source.iterate(64))
    if source.resident:
        batches = [{name: x[rows] for name, x in source.resident.items()} for rows in batches]
    return get_labels(batches)


def encode_image(pixels, image_format="PNG", **options):
    Image.fromarray(pixels).save(data := io.BytesIO(), image_format, **options)
    return data.getvalue()


def replace_shards(dataset, *shards, **changes):
    return replace(dataset, splits=dict.fromkeys(dataset.splits, Split(shards, True)), **changes)


@pytest.mark.parametrize("use_windows", [False, True])
def test_order_depends_only_on_seed_and_offset(numbered_dataset, monkeypatch, use_windows):
    monkeypatch.setattr(ordering, "WINDOW_BYTES", 0)

    def read_order(count, **options):
        return read_training_order(numbered_dataset, count, use_windows=use_windows, **options)

    order = read_order(2 * EXAMPLE_COUNT)
    assert (
        sorted(order[:EXAMPLE_COUNT]) == sorted(order[EXAMPLE_COUNT:]) == list(range(EXAMPLE_COUNT))
    )
    assert order[:EXAMPLE_COUNT] != order[EXAMPLE_COUNT:]
    assert len({label // 200 for label in order[:50]}) == (2 if use_windows else 3)
    assert read_order(50, seed=1) != order[:50]
    assert read_order(200, offset=550) == order[550:750]
    assert read_order(200, offset=550, device_bytes=10**9) == order[550:750]
    monkeypatch.setattr(loader_module, "MEMORY_LIMIT", 0)
    assert read_order(200, offset=550) == order[550:750]


def test_order_is_pinned(numbered_dataset):
    """Stored runs resume exactly only while this holds."""
    assert read_training_order(numbered_dataset, 4, seed=7, offset=EXAMPLE_COUNT) == [
        410,
        584,
        418,
        482,
    ]


def test_hosts_read_their_own_parts(numbered_dataset):
    parts = [set(read_training_order(numbered_dataset, 300, hosts=(host, 4))) for host in range(4)]
    assert parts == [set(range(150 * host, 150 * host + 150)) for host in range(4)]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 12))
def test_host_parts_are_disjoint_complete_and_even(sizes, host_count):
    shards = [Shard(str(index), size, 0, helpers.RAW_LAYOUT) for index, size in enumerate(sizes)]
    parts = [
        [
            (shard_slice.shard.path, shard_slice.start + i)
            for shard_slice in ordering.get_host_slices(shards, host_index, host_count)
            for i in range(shard_slice.example_count)
        ]
        for host_index in range(host_count)
    ]
    assert [row for part in parts for row in part] == [
        (s.path, i) for s in shards for i in range(s.example_count)
    ]
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_resuming_does_not_decode_skipped_examples(tmp_path, numbered_dataset):
    def write_dataset(corrupt_indices):
        images = [encode_image(np.full((2, 2), i % 256, np.uint8)) for i in range(EXAMPLE_COUNT)]
        records = [
            {"image": b"?" if i in corrupt_indices else image, "label": i}
            for i, image in enumerate(images)
        ]
        layout = replace(helpers.RAW_LAYOUT, image_encoding="sized", id_key=None)
        return replace_shards(
            numbered_dataset, helpers.write_shard(tmp_path / "shard", records, layout)
        )

    order = read_training_order(write_dataset(set()), EXAMPLE_COUNT)
    corrupt_dataset = write_dataset(set(order[:400]))
    assert read_training_order(corrupt_dataset, 100, offset=400) == order[400:500]
    with pytest.raises(DamagedShardError, match="not an image"):
        read_training_order(corrupt_dataset, 100, offset=350)


@pytest.mark.parametrize("difference", [1, -1])
def test_wrong_record_count_raises(numbered_dataset, difference):
    shards = [
        replace(s, example_count=s.example_count + difference)
        for s in numbered_dataset.splits["test"].shards
    ]
    loader = Loader(replace_shards(numbered_dataset, *shards), "test", numbered_dataset.image)
    with pytest.raises(DamagedShardError, match="has 200 records"):
        list(loader.iterate_in_order(64, ["label"]))


def test_out_of_range_label_raises(numbered_dataset):
    loader = Loader(replace(numbered_dataset, classes=("a", "b")), "test", numbered_dataset.image)
    with pytest.raises(DamagedShardError, match="label 199 for 2 classes"):
        list(loader.iterate_in_order(64, ["label"]))


@pytest.mark.parametrize("output_side", [64, 32])
@pytest.mark.parametrize(("damage", "reason"), [("truncate", "truncated"), ("flip", "checksum")])
def test_corruption_of_an_open_shard_raises(tmp_path, output_side, damage, reason):
    dataset = create_numbered_dataset(tmp_path, 1, side=64)
    spec = replace(dataset.image, height=output_side, width=output_side)
    batches = Loader(dataset, "train", spec).iterate_shuffled(16, seed=0)
    get_labels([next(batches)])
    with open(tmp_path / "0.tfrec", "r+b") as file:
        if damage == "truncate":
            file.truncate(2000)
        else:
            file.seek(2000)
            file.write(b"\x01")
    with pytest.raises(DamagedShardError, match=rf"0.tfrec is damaged: .*{reason}"):
        for batch in islice(batches, 100):
            get_labels([batch])


def test_index_is_cached_until_the_shard_changes(tmp_path, monkeypatch):
    build_index, built_paths = record_index._build_index, []

    def record_build(shard, *arguments):
        built_paths.append(shard.path)
        return build_index(shard, *arguments)

    def read_labels(dataset):
        return next(Loader(dataset, "test", dataset.image).iterate_in_order(8, ["label"]))["label"]

    monkeypatch.setattr(record_index, "_build_index", record_build)
    images = np.zeros((2, 2, 2, 1), np.uint8)
    dataset = helpers.create_array_dataset(tmp_path, images, [0, 1], 2)
    assert [read_labels(dataset).tolist() for _ in range(2)] == [[0, 1]] * 2
    assert len(built_paths) == 1
    stat = os.stat(built_paths[0])
    time.sleep(0.02)  # The resolution of file times.
    helpers.create_array_dataset(tmp_path, images, [1, 0], 2)
    os.utime(built_paths[0], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert read_labels(dataset).tolist() == [1, 0]
    for path in (storage.get_cache_directory() / "indexes").glob("*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    assert read_labels(dataset).tolist() == [1, 0]


def test_reading_works_where_the_direct_copy_is_unavailable(numbered_dataset, monkeypatch):
    expected = read_training_order(numbered_dataset, EXAMPLE_COUNT)
    monkeypatch.setattr(memory_map, "_readv", lambda *_: -1)
    assert read_training_order(numbered_dataset, EXAMPLE_COUNT) == expected


def test_retained_views_are_not_overwritten_by_later_batches(numbered_dataset):
    batches = Loader(numbered_dataset, "train", numbered_dataset.image).iterate_in_order(
        10, ["image"]
    )
    first_pixels = [batch["image"][0, 0] for batch in batches]
    assert [pixels[0, 0] for pixels in first_pixels] == [
        i % 256 for i in range(0, EXAMPLE_COUNT, 10)
    ]


@pytest.fixture
def worker_processes(monkeypatch):
    """Makes the loader decode in processes, and returns a function that lists them."""
    monkeypatch.setattr(read_pool, "MAX_DECODING_THREADS", 0)
    monkeypatch.setattr(loader_module, "LONG_JOB_BYTES", 0)
    initial_children = set(psutil.Process().children())
    return lambda: list(set(psutil.Process().children()) - initial_children)


def test_worker_processes_give_the_same_batches_and_exit(numbered_dataset, worker_processes):
    loader = Loader(numbered_dataset, "train", replace(numbered_dataset.image, height=4, width=4))
    batches = loader.iterate_shuffled(50, seed=0)
    assert get_labels(list(islice(batches, 12))) == read_training_order(
        numbered_dataset, EXAMPLE_COUNT
    )
    assert (workers := worker_processes())
    batches.close()
    assert not psutil.wait_procs(workers, timeout=30)[1]


def test_killed_worker_process_is_a_transient_error(numbered_dataset, worker_processes):
    loader = Loader(numbered_dataset, "train", replace(numbered_dataset.image, height=4, width=4))
    next(batches := loader.iterate_shuffled(50, seed=0))
    for worker in worker_processes():
        worker.kill()
    with pytest.raises(TransientError, match="was killed"):
        list(islice(batches, 1000))


def measure_cache_bytes():
    """Counts unnamed files too, by the descriptors that hold them."""
    directory, sizes = storage.get_cache_directory() / "shards", {}
    for path in [*Path("/proc/self/fd").iterdir(), *directory.iterdir()]:
        with suppress(OSError):
            if path.resolve().parent == directory:
                sizes[path.stat().st_ino] = path.stat().st_size
    return sum(sizes.values())


def test_streaming_three_times_the_cache_stays_within_its_limit(tmp_path, gcs, monkeypatch):
    local = create_numbered_dataset(tmp_path / "shards", 24, side=16)
    gcs.put_directory("gs://bucket/shards", tmp_path / "shards")
    shards = local.splits["train"].shards
    remote = replace_shards(
        local, *(replace(s, path=f"gs://bucket/shards/{Path(s.path).name}") for s in shards)
    )
    limit = sum(shard.size_bytes for shard in shards) // 3
    monkeypatch.setenv("SHARDLINE_FETCH_GB", str(limit / 1e9))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 10**12}))
    monkeypatch.setattr(ordering, "MAX_WINDOW_SHARDS", 4)
    batches, cache_sizes = [], []
    for batch in Loader(remote, "train", remote.image).iterate_shuffled(
        10, 0, 0, 2 * EXAMPLE_COUNT
    ):
        batches.append(batch)
        cache_sizes.append(measure_cache_bytes())
    assert limit / 2 < max(cache_sizes) <= limit
    assert get_labels(batches) == read_training_order(local, 2 * EXAMPLE_COUNT, use_windows=True)
    assert sum("alt" in request.query for request in gcs.proxy.requests) <= 2 * len(shards)
    in_order = Loader(remote, "train", remote.image).iterate_in_order(64, ["image", "label"])
    assert get_labels(list(in_order)) == list(range(EXAMPLE_COUNT))


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
def test_mixed_layouts_match_the_converters_pixels(tmp_path, numbered_dataset, resize):
    spec = ImageSpec(16, 16, 3, resize)
    ramp = np.add.outer(np.arange(40) * 2, np.arange(80) * 2).astype(np.uint8)
    pixels = np.dstack([ramp, ramp[::-1], 255 - ramp])
    (exif := Image.Exif())[0x0112] = 6
    files = [
        encode_image(pixels),
        encode_image(pixels, "JPEG"),
        encode_image(pixels, "JPEG", exif=exif),
    ]
    expected = np.stack([load_pixels(data, spec) for data in [*files, files[0]]])
    external = RecordLayout("image/encoded", "any_size", None, label_keys=("class",), label_base=1)
    dataset = replace_shards(
        numbered_dataset,
        helpers.write_shard(
            tmp_path / "a", [{"image/encoded": x, "class": 3} for x in files], external
        ),
        helpers.write_shard(
            tmp_path / "b", [{"image": expected[0].tobytes(), "label": 1, "id": b"x"}]
        ),
        image=spec,
    )
    (batch,) = Loader(dataset, "test", spec).iterate_in_order(8, ("image", "label", "id"))
    assert (batch["label"].tolist(), batch["id"].tolist()) == ([2, 2, 2, 1], ["0", "1", "2", "x"])
    np.testing.assert_equal(batch["image"], expected)
    # TensorFlow's decoder and resizing are an independent reference.
    pod_batch = next(create_pod_dataset(dataset, spec, 0, 0, 0, 1, 4).as_numpy_iterator())
    assert sorted(pod_batch["label"]) == [1, 2, 2, 2]
    assert np.abs(pod_batch["image"] - expected[0].astype(int)).mean(axis=(1, 2, 3)).max() < 2


def test_intensity_range_applies_to_deep_records_only(tmp_path, numbered_dataset):
    spec = ImageSpec(16, 16, 1, "stretch", (0, 1020))
    pixels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    files = [encode_image(pixels), encode_image(pixels.astype(np.uint16) * 4)]
    layout = RecordLayout("image", "any_size", None, label_keys=("label",))
    shard = helpers.write_shard(tmp_path / "a", [{"image": x, "label": 0} for x in files], layout)
    dataset = replace_shards(numbered_dataset, shard, image=spec)
    for batch in (
        next(Loader(dataset, "test", spec).iterate_in_order(2, ("image", "label"))),
        next(create_pod_dataset(dataset, spec, 0, 0, 0, 1, 2).as_numpy_iterator()),
    ):
        np.testing.assert_equal(batch["image"][..., 0], [pixels, pixels])


def test_resized_masks_keep_their_values_and_are_padded_with_void(tmp_path):
    masks = np.random.default_rng(0).choice(np.array([0, 4], np.uint8), (2, 10, 20))
    dataset = helpers.create_array_dataset(tmp_path, masks[..., None], masks, 5, "segmentation")
    spec = ImageSpec(16, 16, 3, "pad")
    for batch in (
        next(Loader(dataset, "test", spec).iterate_in_order(8, ("image", "label"))),
        next(create_pod_dataset(dataset, spec, 0, 0, 0, 1, 2).as_numpy_iterator()),
    ):
        assert batch["image"].shape == (2, 16, 16, 3)
        assert set(batch["label"][:, 4:12].ravel()) == {0, 4}
        assert set(batch["label"][:, :4].ravel()) == {VOID}


@pytest.mark.parametrize(
    ("task", "has_soft_labels", "stored_labels", "expected"),
    [
        ("regression", False, [[0.5, -2.0], [3, 4]], [[0.5, -2], [3, 4]]),
        ("single_label", True, [[0.25, 0.75], [0]], [[0.25, 0.75], [1, 0]]),
        ("multi_label", True, [[0.25, 0.5], [1, 1]], [[0.25, 0.5], [1, 1]]),
    ],
)
def test_float_labels_are_float32_in_both_readers(
    tmp_path, numbered_dataset, task, has_soft_labels, stored_labels, expected
):
    shards = []
    for index, dtype in enumerate(("float32", "int64")):
        data = encode_records([{"image": bytes(4), "label": stored_labels[index]}])
        (path := tmp_path / dtype).write_bytes(data)
        layout = replace(helpers.RAW_LAYOUT, id_key=None, label_dtype=dtype)
        shards.append(Shard(str(path), 1, len(data), layout))
    split = Split(tuple(shards), True, has_soft_labels=has_soft_labels)
    dataset = replace(numbered_dataset, task=task, classes=("a", "b"), splits={"train": split})
    for batch in (
        next(Loader(dataset, "train", dataset.image).iterate_in_order(2, ["label"])),
        next(create_pod_dataset(dataset, dataset.image, 0, 0, 0, 1, 2).as_numpy_iterator()),
    ):
        assert batch["label"].dtype == np.float32
        assert sorted(batch["label"].tolist()) == expected


def test_shard_subsets_are_divided_among_hosts_by_both_readers(numbered_dataset):
    is_selected = (np.arange(EXAMPLE_COUNT) % 5 == 0) | (np.arange(EXAMPLE_COUNT) >= 400)
    shards = ordering.select_examples(numbered_dataset.splits["train"].shards, is_selected)
    dataset = replace_shards(numbered_dataset, *shards)
    for host_index, expected in enumerate(np.flatnonzero(is_selected).reshape(4, 70).tolist()):
        assert sorted(read_training_order(dataset, 70, hosts=(host_index, 4))) == expected
        if host_index < 2:
            pod_dataset = create_pod_dataset(dataset, dataset.image, 0, 0, host_index, 4, 70)
            assert sorted(get_labels([next(pod_dataset.as_numpy_iterator())])) == expected


@pytest.mark.parametrize("use_windows", [False, True])
@pytest.mark.parametrize(("limit_rows", "cached_count"), [(10**6, 600), (250, 250), (0, 0)])
def test_later_epochs_decode_only_uncached_examples(
    numbered_dataset, monkeypatch, use_windows, limit_rows, cached_count
):
    monkeypatch.setattr(ordering, "WINDOW_BYTES", 0)
    monkeypatch.setenv(decode_cache.LIMIT_VARIABLE, str((16 * limit_rows + 1) / 1e9))
    decode_records, decoded_counts = sources.decode_records, []

    def count_and_decode(task, output):
        decoded_counts.append(len(output))
        decode_records(task, output)

    monkeypatch.setattr(sources, "decode_records", count_and_decode)
    monkeypatch.setattr(read_pool, "get_core_count", lambda: 1)
    loader = Loader(numbered_dataset, "train", replace(numbered_dataset.image, height=4, width=4))
    batches = list(loader.iterate_shuffled(10, 0, 0, 3 * EXAMPLE_COUNT, use_windows=use_windows))
    assert sum(decoded_counts) == EXAMPLE_COUNT + 2 * (EXAMPLE_COUNT - cached_count)
    assert get_labels(batches) == read_training_order(
        numbered_dataset, 3 * EXAMPLE_COUNT, use_windows=use_windows
    )


def test_decode_cache_stops_growing_when_memory_is_low(monkeypatch):
    available_bytes = iter([1000, 900, 499, 499])
    monkeypatch.setattr(decode_cache, "get_available_bytes", lambda: next(available_bytes))
    monkeypatch.setattr(decode_cache, "_CHECK_INTERVAL_BYTES", 0)
    cache, rows = decode_cache.DecodeCache(3), np.ones((3, 4), np.uint8)
    for index in range(3):
        cache.write_rows("image", np.array([index]), rows[:1])
    assert cache.read_rows("image", np.arange(3), rows).tolist() == [False, True, True]


def test_pod_reader_resumes_and_divides_examples_among_workers(numbered_dataset):
    def read_order(batch_count, offset=0, host_index=0):
        dataset = create_pod_dataset(
            numbered_dataset, numbered_dataset.image, 0, offset, host_index, 2, 50
        )
        return get_labels(list(dataset.take(batch_count).as_numpy_iterator()))

    order = read_order(12)
    assert sorted(order[:300]) == sorted(order[300:]) == list(range(300)) != order[:300]
    assert order[:300] != order[300:]
    assert read_order(2, offset=500) == order[250:350]
    assert sorted(read_order(6, host_index=1)) == list(range(300, 600))
