from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from pipeline.data import ordering
from pipeline.data.loader import Loader
from pipeline.lineage.keys import compute_keys
from pipeline.lineage.recorder import KeyRecorder
from tests.image_shards.helpers import create_noise
from tests.pipeline import helpers


def test_resumed_streaming_records_read_shards_without_fetching_them(tmp_path, gcs, monkeypatch):
    images = create_noise(0, (120, 16, 16, 3))
    local = helpers.create_array_dataset(
        tmp_path / "shards", images, np.arange(120), 120, shards=12
    )
    gcs.put_directory("gs://bucket/shards", tmp_path / "shards")
    split = local.splits["train"]
    shards = [replace(x, path=f"gs://bucket/shards/{Path(x.path).name}") for x in split.shards]
    remote = replace(local, splits={"train": replace(split, shards=tuple(shards))})
    monkeypatch.setenv("SHARDLINE_FETCH_GB", "0")
    monkeypatch.setattr(ordering, "WINDOW_BYTES", 0)

    read_indices = []
    for offset in (0, 40):  # The first process ends without collecting its keys.
        loader = Loader(remote, "train", remote.image)
        with KeyRecorder(str(tmp_path / "run"), loader) as recorder:
            for batch in islice(loader.iterate_shuffled(10, 0, offset, 40), 4):
                read_indices += batch["label"].tolist()
            if offset:
                keys = recorder.collect_keys(loader.mark_read_examples(0, 80, use_windows=True))
                recorder.remove_saved_keys()

    downloads = Counter(x.path for x in gcs.proxy.requests if "alt" in x.query)
    assert list(downloads.values()) == [1] * 8
    all_keys = compute_keys(Loader(local, "train", local.image))
    np.testing.assert_equal(list(keys), [field[sorted(read_indices)] for field in all_keys])
    assert not list(tmp_path.glob("run/*/*.npz"))
