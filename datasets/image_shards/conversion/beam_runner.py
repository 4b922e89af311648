"""Encodes shards on Apache Beam, for datasets that are too large for one machine."""

import pickle
import tempfile
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from image_shards import storage
from image_shards.errors import UserError

T = TypeVar("T")

_LOCAL_RUNNERS = ("direct", "fnapi", "prism")


def check_reachable(runner: str, paths: Iterable[str]) -> None:
    """Raises UserError if `runner` has remote workers and one of `paths` is local."""
    if any(name in runner.lower() for name in _LOCAL_RUNNERS):
        return
    if local_path := next((path for path in paths if not storage.is_remote(path)), None):
        raise UserError(
            f"The workers of {runner} cannot reach {local_path}. Put the output, the source (as "
            "image files, not an archive or an array) and --beam_option=--temp_location on gs://."
        )


def run_shards(
    function: Callable[[T], object], tasks: Sequence[T], runner: str, options: list[str]
) -> None:
    """Calls `function` on each task at least once. It must store its result in the journal."""
    if not tasks:  # Starting a job on a managed service takes minutes and is billed.
        return
    try:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions
    except ImportError:
        raise UserError("--runner needs Apache Beam: install Shardline's extra `beam`.") from None
    # Without an explicit list of flags, Beam would parse `sys.argv`.
    pipeline_options = PipelineOptions(options)
    with tempfile.TemporaryDirectory() as scratch_directory, ThreadPoolExecutor(8) as pool:
        # Tasks list every image, which exceeds the job graph's size limit, so they are files.
        staging_directory = storage.join(
            pipeline_options.get_all_options()["temp_location"] or scratch_directory,
            f"tasks-{uuid.uuid4().hex}",
        )
        check_reachable(runner, [staging_directory])
        paths = [storage.join(staging_directory, str(index)) for index in range(len(tasks))]
        list(
            pool.map(lambda path, task: storage.write_bytes(path, pickle.dumps(task)), paths, tasks)
        )
        try:
            with beam.Pipeline(runner, options=pipeline_options) as pipeline:
                staged: Any = pipeline | "Plan" >> beam.Create(paths, reshuffle=True)  # type: ignore[no-untyped-call]
                staged | "Encode" >> beam.Map(_run_task, function)  # type: ignore[no-untyped-call]
        except Exception as error:  # Beam wraps a worker's error in the text of its traceback.
            reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
            raise UserError(
                f"The Beam job on {runner} failed: {reason}\nFinished shards are kept."
            ) from None
        finally:
            list(pool.map(storage.remove, paths))


def _run_task(path: str, function: Callable[[Any], object]) -> None:
    function(pickle.loads(storage.read_bytes(path)))
