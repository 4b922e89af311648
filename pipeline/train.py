"""python -m pipeline.train"""

import math
import os
import time
from collections.abc import Iterable
from typing import Annotated, Any, Unpack

from image_shards.errors import UserError
from image_shards.sample import get_sample_path
from image_shards.utils.console import logger
from image_shards.utils.validation import normalize_options
from pipeline.config.options import (
    SettingOptions,
    TrainOptions,
    check_options,
    parse_image_size,
    select_options,
)
from pipeline.config.recipes import is_recipe_file, merge_recipe
from pipeline.config.user_objects import register_objects
from pipeline.data.in_memory import is_path_data
from pipeline.devices.selection import select_devices
from pipeline.runs.directory import get_fold_directory
from pipeline.runs.persistence import warn_if_output_is_ephemeral
from pipeline.training.cross_validation import select_fold, train_all_folds
from pipeline.training.object_data import convert_training_objects
from pipeline.training.resolution import (
    RunRequest,
    choose_default_directory,
    resolve_new_run,
    resolve_run,
)
from pipeline.training.runner import run_training
from pipeline.utils.cli import normalize_paths, run_command

__all__ = ["train"]


def train(
    data: Annotated[
        str | list[str] | Iterable[Any] | None,
        "Shards or images. The bundled sample by default.",
    ] = None,
    output: Annotated[str | None, "The run directory; by default named after the options."] = None,
    dry_run: Annotated[bool, "Print the plan and stop."] = False,
    **options: Unpack[TrainOptions],
) -> dict[str, Any]:
    """Trains a model and returns its metrics. The same call again resumes the run.

    From Python, `data` may also be arrays, a DataFrame or an iterable of examples, as for
    `shardline.convert`.
    """
    if not isinstance(output, str | os.PathLike | None):
        raise UserError(
            f"output must be the path of the run directory, not {type(output).__name__}. Pass "
            "images and labels as one tuple: train((images, labels), output)."
        )
    options = register_objects(normalize_options(options))
    check_options(options, TrainOptions)
    options = _normalize_settings(options)
    deadline = time.monotonic() + 60 * options.get("max_minutes", math.inf)
    fold = _normalize_fold(options)
    output, devices = output and os.fspath(output), select_devices(options)
    if data is None:
        data = get_sample_path()
    elif not is_path_data(data):
        data = convert_training_objects(data, options, bool(fold), output)
    paths = normalize_paths(data)
    request = RunRequest(paths, options, devices, deadline)
    first_request = select_fold(request, 0) if fold == "all" else request
    if output:
        directory, dataset = output, None
    else:
        dataset = resolve_new_run(first_request).dataset
        directory = choose_default_directory(paths, options, fold, dataset)
    if dry_run:
        first_directory = get_fold_directory(directory, 0) if fold == "all" else directory
        run = resolve_run(first_request, first_directory, dataset)
        if not run.stored:
            run.check_new_run()
        return run.create_plan(request.devices).to_json(run.dataset) | {"output": directory}
    warn_if_output_is_ephemeral(directory)
    if fold == "all":
        metrics = train_all_folds(request, directory, dataset)
    else:
        metrics = run_training(request, directory, dataset).metrics
    if (step_count := metrics.get("steps", 0)) < metrics.get("planned_steps", 0):
        logger.info(f"It ended early, after {step_count} of {metrics['planned_steps']} steps.")
    logger.info(f"The run is in {directory}")
    return {"run": directory} | _remove_per_class_metrics(metrics)


def _normalize_settings(options: TrainOptions) -> TrainOptions:
    """Gives equal settings one form, since a resumed run compares them."""
    if is_recipe_file(options.get("recipe", "")):  # The file may change, so its content is kept.
        options = {**options, **merge_recipe(select_options(SettingOptions, options))}
        del options["recipe"]
    if size := parse_image_size(options):
        options["image_size"] = size[0] if size[0] == size[1] else f"{size[0]}x{size[1]}"
    if "extra_train_data" in options:
        options["extra_train_data"] = normalize_paths(options["extra_train_data"])
    return options


def _normalize_fold(options: TrainOptions) -> str:
    """Leaves only an integer `fold` in `options`. Returns it as text, or `all`, or ''."""
    fold = str(options.pop("fold", ""))
    if "folds" in options and not fold:
        raise UserError("--folds needs --fold: an index from 0, or all.")
    if fold and fold != "all":
        if not fold.isdecimal():
            raise UserError(f"--fold must be an index from 0, or all, not {fold!r}.")
        options["fold"] = int(fold)
    return fold


def _remove_per_class_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """They remain in metrics.json."""
    return {
        name: _remove_per_class_metrics(value) if isinstance(value, dict) else value
        for name, value in metrics.items()
        if name != "per_class"
    }


if __name__ == "__main__":
    run_command(train)
