import os

import pytest

from image_shards.conversion.beam_runner import run_shards
from image_shards.conversion.shard_encoder import encode_shard
from image_shards.convert import convert
from image_shards.errors import UserError
from tests.cloud.images import create_images
from tests.servers.cloud_storage import read_directory

# DirectRunner would download a program.
RUNNER = "FnApiRunner"
TWO_WORKERS = ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]


@pytest.fixture
def beam():
    pytest.importorskip("apache_beam", reason="Beam is an optional extra")


def test_two_beam_workers_write_same_bytes_as_local_conversion(beam, gcs, tmp_path, monkeypatch):
    def encode_and_record_process_id(task):
        (tmp_path / f"worker-{os.getpid()}").touch()
        return encode_shard(task)

    source = create_images(tmp_path / "source", count=240, side=128)
    expected_files = read_directory(convert(str(source), str(tmp_path / "local"), workers=1))
    gcs.put_directory("gs://bucket/images", source)
    monkeypatch.setattr(
        "image_shards.conversion.converter.encode_shard", encode_and_record_process_id
    )
    options = [*TWO_WORKERS, "--temp_location=gs://bucket/temp"]
    convert("gs://bucket/images", "gs://bucket/shards", runner=RUNNER, beam_options=options)
    assert gcs.read_directory("gs://bucket/shards") == expected_files
    assert gcs.read_directory("gs://bucket/temp") == {}
    workers = {marker.name for marker in tmp_path.glob("worker-*")}
    assert len(workers) == 2 and f"worker-{os.getpid()}" not in workers


def test_worker_error_and_unknown_runner_are_reported(beam):
    with pytest.raises(UserError, match="No such file or directory"):
        run_shards(os.listdir, ["/absent"], RUNNER, [])
    with pytest.raises(UserError, match="Valid values"):
        run_shards(print, ["task"], "DirectRuner", [])


def test_no_job_is_started_when_every_shard_is_finished(beam, monkeypatch):
    jobs = []
    monkeypatch.setattr("apache_beam.Pipeline", lambda runner, **_: jobs.append(runner))
    run_shards(print, [], RUNNER, [])
    assert not jobs


def test_remote_runner_rejects_local_paths(tmp_path):
    source = create_images(tmp_path / "source", count=4, side=8)
    with pytest.raises(UserError, match="cannot reach"):
        convert(str(source), str(tmp_path / "out"), runner="DataflowRunner")
