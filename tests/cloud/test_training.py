"""Training from Cloud Storage, with the shards streamed_shards."""

import json
import os
import re
import subprocess
import sys
from urllib.parse import unquote

import pytest

from image_shards.convert import convert
from tests.cloud.images import create_images
from tests.servers.cloud_storage import SECRET, read_directory
from tools.kaggle_bridge import kaggle_bridge

pytestmark = pytest.mark.each_engine


def run_python(*arguments):
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert SECRET not in process.stdout + process.stderr
    return process.stdout


def get_downloaded_shard(request):
    """Returns the bucket and shard name that `request` downloads, or None."""
    match = re.search(r"/b/([^/]+)/o/(?:.*/)?([^/]+\.tfrecord-[0-9of-]+)$", unquote(request.path))
    return match.groups() if match and "alt" in request.query else None


def test_convert_and_train_on_private_bucket(gcs, tmp_path):
    gcs.private_buckets.add("bucket")
    gcs.authenticate()
    os.environ["SHARDLINE_FETCH_GB"] = "0"
    source = create_images(tmp_path, count=200, side=8)
    run_python("-m", "tools.make_tfrecords", f"--source={source}", "--output=gs://bucket/shards")
    flags = ["--data=gs://bucket/shards", "--output=gs://bucket/run", "--batch_size=16"]
    run_python("-m", "pipeline.train", "--tpu=auto", *flags, "--steps=60", "--checkpoint_every=20")
    run = gcs.read_directory("gs://bucket/run")
    assert run["model.weights.h5"].startswith(b"\x89HDF")
    assert json.loads(run["metrics.json"])["validation"]["accuracy"] > 0.9
    streamed_shards = set(filter(None, map(get_downloaded_shard, gcs.proxy.requests)))
    shards = {
        name for name in gcs.read_directory("gs://bucket/shards") if name.startswith(("tr", "val"))
    }
    assert streamed_shards == {("bucket", name) for name in shards}
    assert not any(SECRET.encode() in data for data in run.values())


TRAIN_TWICE_SCRIPT = """
import sys
from image_shards.errors import UserError
from pipeline.data import loader, ordering
from pipeline.train import train

# Fetches the shards in every epoch, as for a large dataset.
loader.MEMORY_LIMIT = ordering.WINDOW_BYTES = 0
options = dict(steps=120, batch_size=16, steps_per_execution=4, checkpoint_every=8)
options["model"] = "tests.pipeline.helpers:build_linear_model"
try:
    train("gs://kds-unrecorded", sys.argv[2], **options)
except UserError as error:
    print(error)
print(train(sys.argv[1], sys.argv[2], **options)["steps"])
"""


def test_training_resumes_after_kaggle_mirror_expires(gcs, kaggle, tmp_path):
    """An unrecorded mirror's expiry stops the run. The bridge's mirror is replaced on expiry."""
    shards = convert(
        str(create_images(tmp_path / "source", 72, 64)), str(tmp_path / "shards"), folds=6
    )
    gcs.put_directory("gs://kds-unrecorded/deep/down", shards)
    kaggle.add_version("bob/shards", shards)
    mirror_path = kaggle_bridge(dataset="bob/shards")
    kaggle.is_mirroring_enabled = False
    os.environ["SHARDLINE_FETCH_GB"] = "0"
    run, checkpoint_at_expiry = tmp_path / "run", {"": ""}

    def expire_after_new_checkpoint(request):
        bucket, _ = get_downloaded_shard(request) or ("", "")
        if bucket not in checkpoint_at_expiry:
            newest = max((path.name for path in run.glob("checkpoints/*.npz")), default="")
            if newest > max(checkpoint_at_expiry.values()):
                checkpoint_at_expiry[bucket] = newest
                gcs.delete_bucket(bucket)

    gcs.proxy.intercept = expire_after_new_checkpoint
    output = run_python("-c", TRAIN_TWICE_SCRIPT, mirror_path, str(run))
    assert set(checkpoint_at_expiry) == {"", "kds-unrecorded", "kds-0"}
    assert "has expired" in output and "kaggle://OWNER/SLUG" in output and "resumes" in output
    assert output.split()[-1] == "120" and kaggle.download_count == 1
    assert not any(SECRET.encode() in data for data in read_directory(run).values())
