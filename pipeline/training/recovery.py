"""What to do after a transient error, unreadable data or an out-of-memory error."""

import time
from dataclasses import replace

from image_shards import storage
from image_shards.errors import UserError
from image_shards.readers.shard_cache import renew_access
from image_shards.utils.console import logger
from pipeline.planning.datasets import open_training_data
from pipeline.planning.plan import TrainingPlan
from pipeline.runs.checkpoints import CheckpointManager
from pipeline.training.resolution import ResolvedRun
from pipeline.utils.error_classification import FailureKind, create_unreadable_data_error

RETRY_DELAY_SECONDS = (1, 5, 15, 30, 60)  # The sequence restarts after each new checkpoint.


class RecoveryPolicy:
    """Each method prepares the next attempt, or raises UserError if there should be none."""

    def __init__(self, directory: str, checkpoints: CheckpointManager) -> None:
        self._checkpoints, self._delays = checkpoints, iter(RETRY_DELAY_SECONDS)
        self._checkpoint_name: str | None = None
        self._remedy = f"The same command resumes {directory} from its last checkpoint."

    def reduce_memory(self, run: ResolvedRun, plan: TrainingPlan) -> TrainingPlan:
        """Halves a default batch size, or else accumulates gradients over more micro-batches."""
        is_fixed = plan.batch.is_fixed or bool(self._checkpoints.list_names())
        if not (batch := replace(plan.batch, is_fixed=is_fixed).reduce_memory()):
            raise UserError(
                "Out of memory with one example on each device. Use a smaller --image_size or "
                "--model, with a new --output."
            )
        if batch.size != plan.batch.size:
            logger.warning(f"Out of memory: continuing with batch size {batch.size}.")
            return run.create_plan(plan.devices, batch)
        logger.warning(
            f"Out of memory: accumulating each batch of {batch.size} over "
            f"{batch.micro_batch_count} micro-batches."
        )
        return replace(plan, batch=batch)

    def wait_for_retry(
        self, run: ResolvedRun, failure: FailureKind, cause: str, host_count: int
    ) -> ResolvedRun:
        """Returns `run`, with its dataset reopened if that had become unreadable."""
        data = run.request.data
        remote_paths = [x for x in data if storage.is_remote(x) or x.startswith("kaggle://")]
        if failure == "bad_data" or (failure == "unreadable" and not remote_paths):
            raise create_unreadable_data_error(cause)
        # The directory is not listed, since it may be what has failed.
        if (name := self._checkpoints.latest_valid_name) != self._checkpoint_name:
            self._delays, self._checkpoint_name = iter(RETRY_DELAY_SECONDS), name
        if (delay := next(self._delays, None)) is None or host_count > 1:
            raise UserError(f"Giving up after: {cause}\n{self._remedy}")
        logger.warning(f"Retrying from the last checkpoint in {delay} s, after: {cause}")
        time.sleep(delay)
        if failure != "unreadable":
            return run
        try:
            for path in remote_paths:
                renew_access(path)
        except UserError as error:
            raise UserError(f"{error}\n{self._remedy}") from None
        dataset = open_training_data(data, run.requested, run.stored)
        if dataset.fingerprint != run.dataset.fingerprint:
            raise UserError(f"--data changed while training. With the old data: {self._remedy}")
        return replace(run, dataset=dataset)
