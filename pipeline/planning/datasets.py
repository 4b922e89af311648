"""Opens the training data as the settings, or a stored run, require."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypedDict

import numpy as np

from image_shards.dataset import Dataset, RecordOptions, ResizeMode
from image_shards.errors import TransientError, UserError
from image_shards.loading import open_dataset
from image_shards.options import (
    RELEASED_DEFAULTS,
    ConvertOptions,
    get_image_options,
    normalize_to_list,
)
from pipeline.config.options import SettingOptions, parse_image_size, select_options
from pipeline.data.loader import Loader
from pipeline.runs.config import RunConfig
from pipeline.tasks.registry import get_task_class

LABEL_SAMPLE_BYTES = 2**28


class _ImageOptions(TypedDict, total=False):
    image_size: int | str
    resize: ResizeMode


def open_training_data(
    data: list[str], options: SettingOptions, stored: RunConfig | None = None
) -> Dataset:
    """With `stored`, a source is converted as it was for that run, despite new defaults."""
    fold = options.get("fold")

    def open_with(conversion: ConvertOptions) -> Dataset:
        if "task" in options:
            conversion = conversion | {"task": get_task_class(options["task"]).label_kind}
        fold_index = None if fold is None else int(fold)
        record_options = select_options(RecordOptions, options)
        dataset = open_dataset(data, fold=fold_index, conversion=conversion, **record_options)
        if not (extra_paths := options.get("extra_train_data")):
            return dataset
        from image_shards.extra_data import add_training_data  # Imports the image decoders.

        return add_training_data(dataset, normalize_to_list(extra_paths))

    if stored:
        return _reopen_data(open_with, stored)
    dataset = open_with(select_options(_ImageOptions, options))
    if options.get("resize", dataset.image.resize) != dataset.image.resize:
        raise UserError(
            f"--resize is {options['resize']}, but --data was converted with --resize="
            f"{dataset.image.resize}. Drop --resize, or convert the source again."
        )
    return dataset


def _reopen_data(open_with: Callable[[ConvertOptions], Dataset], stored: RunConfig) -> Dataset:
    """The run's own data, if today's defaults or those of 0.1.0 give its fingerprint."""
    current = get_image_options(stored.image)
    del current["intensity_range"]  # Measuring it again gives the same.
    released = current | RELEASED_DEFAULTS
    released["task"] = stored.task
    # A wrong first guess costs a conversion, and few runs crop other than those of 0.1.0.
    candidates = [released, current] if stored.image.resize == "crop" else [current, released]
    results: list[Dataset | UserError] = []
    for conversion in candidates:
        try:
            results.append(dataset := open_with(conversion))
        except TransientError:
            raise
        except UserError as error:
            results.append(error)
        else:
            if dataset.fingerprint == stored.data_fingerprint:
                return dataset
    if isinstance(result := results[candidates.index(current)], UserError):
        raise result
    return result


def check_stored_size(options: SettingOptions, dataset: Dataset) -> None:
    """Refuses to enlarge stored images, which costs time and restores no detail."""
    (height, width), stored = parse_image_size(options) or (0, 0), dataset.image
    factors = (height / stored.height, width / stored.width)
    factor = (min if stored.resize == "pad" else max)(factors)
    encodings = {shard.layout.image_encoding for shard in dataset.splits["train"].shards}
    if factor > 1 and encodings != {"any_size"}:
        recipe = f" (with --recipe={options['recipe']})" if "recipe" in options else ""
        flag = f"--image_size={options['image_size']}"
        raise UserError(
            f"{flag}{recipe} is larger than the {stored.height}x{stored.width} images stored in "
            "--data. Set a smaller size, or convert the original images again: "
            f"python -m tools.make_tfrecords --source=SOURCE --output=NEW {flag}"
        )


def sample_training_labels(dataset: Dataset) -> np.ndarray:
    """Reads the labels of evenly spaced training shards, about `LABEL_SAMPLE_BYTES` in total."""
    train = dataset.splits["train"]
    stride = max(1, math.ceil(sum(shard.size_bytes for shard in train.shards) / LABEL_SAMPLE_BYTES))
    sample = replace(dataset, splits={"train": replace(train, shards=train.shards[::stride])})
    batches = Loader(sample, "train", dataset.image).iterate_in_order(2**16, ["label"])
    return np.concatenate([batch["label"] for batch in batches] or [np.zeros(0, np.int32)])
