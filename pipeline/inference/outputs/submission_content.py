"""Decides what fills the columns of a sample submission."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from image_shards.errors import UserError
from image_shards.formats.table import normalize_column_name
from image_shards.utils.console import logger
from image_shards.utils.text import format_truncated_list
from pipeline.inference.outputs.prediction import OutputOptions
from pipeline.inference.outputs.sample_table import SampleTable
from pipeline.tasks.base import Task

# Metrics that rank or score probabilities, where the others compare labels.
PROBABILITY_METRICS = ("auc", "loss")
_NUMBER = re.compile(r"-?\d*[.,]?\d+")


class Content(NamedTuple):
    # From one image's prediction to a cell for each value column or, if the sample has a row for
    # each image and class, for each of the task's classes.
    format_cells: Callable[[np.ndarray], list[Any]]
    description: str


def choose_content(sample: SampleTable, task: Task, metric: str, options: OutputOptions) -> Content:
    """Raises UserError if the columns of `sample` suit neither the run nor `options`."""
    if task.is_per_pixel:
        content = _choose_run_lengths(sample, task)
    elif task.predicts_probabilities:
        content = _choose_labels_or_probabilities(sample, task, metric, options)
    else:
        content = _choose_values(sample, task, metric, options)
    if content:
        return content
    raise UserError(
        f"The columns of {sample.path} ({format_truncated_list(sample.columns, 12)}) do not fit "
        f"the run's outputs ({format_truncated_list(task.classes, 12)}). Expected the ids, and "
        "either columns named after outputs, or a single one: for the label, for the second of "
        "two classes, or for the only target. Masks may also have a row for each image and class."
    )


def _choose_run_lengths(sample: SampleTable, task: Task) -> Content | None:
    if sample.row_classes is None:
        indices = _find_class_indices(sample.value_names, task.classes)
        if not indices and len(sample.value_names) == 1 and len(task.classes) == 2:
            indices = [int(not task.background_index)]
        return _select_classes(task, indices, "the run lengths of {}") if indices else None
    names = dict.fromkeys(sample.row_classes)
    if not (known_names := [name for name in names if name in task.classes]):
        raise UserError(
            f"{sample.path} has rows for the classes {format_truncated_list(names)}, but the run "
            f"has {format_truncated_list(task.classes, 12)}. Check --run."
        )
    if unknown_names := [name for name in names if name not in task.classes]:
        logger.warning(
            f"The run has no class {format_truncated_list(unknown_names)}, so those rows of "
            f"{sample.path} get empty masks."
        )

    def format_cells(mask: np.ndarray) -> list[Any]:
        return [
            task.format_class_cells(mask, [index])[0] if name in names else ""
            for index, name in enumerate(task.classes)
        ]

    classes = format_truncated_list(known_names)
    return Content(format_cells, f"run lengths, in a row for each image and class ({classes})")


def _choose_values(
    sample: SampleTable, task: Task, metric: str, options: OutputOptions
) -> Content | None:
    if options.probabilities:
        raise UserError("--probabilities is for classes, but this submission has numeric targets.")
    indices = _find_class_indices(sample.value_names, task.classes)
    if not indices and len(sample.value_names) == len(task.classes) == 1:
        indices = [0]
    description = "the predicted {}"
    if "quadratic_kappa" in task.get_metric_directions() and metric != "quadratic_kappa":
        description += ", unrounded. A run with --metric=quadratic_kappa predicts integer grades"
    return _select_classes(task, indices, description) if indices else None


def _choose_labels_or_probabilities(
    sample: SampleTable, task: Task, metric: str, options: OutputOptions
) -> Content | None:
    names, cells = sample.value_names, set(sample.columns[sample.value_names[0]])
    if options.top_k and (len(names) > 1 or options.probabilities):
        raise UserError(
            f"--top_k={options.top_k} fills one column with labels, so it excludes --probabilities "
            f"and several columns. {sample.path} has: {format_truncated_list(names)}."
        )
    if options.top_k:
        return _select_top_labels(task, options.top_k, "--top_k is set")
    # A column of labels may have the name of a class.
    is_blank_label = cells == {""} and normalize_column_name(names[0]) == "label"
    is_label_column = len(names) == 1 and (is_blank_label or _has_text(cells))
    if (indices := _find_class_indices(names, task.classes)) and not is_label_column:
        return _select_classes(task, indices, "the probability of {}")
    if len(names) > 1:
        return None
    if reason := _explain_probabilities(cells, task, metric, options.probabilities):
        description = "the probability of {}, because " + reason
        return (
            _select_classes(task, [len(task.classes) - 1], description) if task.is_binary else None
        )
    if (count := _count_labels(cells, sample.path, task)) > 1:
        return _select_top_labels(task, count, f"the sample has {count} in a cell")
    hint = f". --probabilities writes that of {task.classes[-1]}" * task.is_binary
    return Content(lambda values: next(task.format_table_rows(values, False)), f"labels{hint}")


def _select_classes(task: Task, indices: list[int], description: str) -> Content:
    names = format_truncated_list(task.classes[index] for index in indices)
    return Content(
        partial(task.format_class_cells, class_indices=indices), description.format(names)
    )


def _select_top_labels(task: Task, count: int, reason: str) -> Content:
    count = min(count, len(task.classes))
    return Content(
        lambda values: [task.format_top_labels(values, count)],
        f"the {count} most probable labels of each image, because {reason}",
    )


def _count_labels(cells: set[str], path: str, task: Task) -> int:
    """The number of guesses that the sample has for each image, if an image has one class."""
    if task.has_several_labels:
        return 1
    classes = set(task.classes)
    cell_labels = [cell.split("|" if "|" in cell else None) for cell in cells - classes]
    count = max(map(len, cell_labels), default=1)
    if count > 1 and all(map(classes.isdisjoint, cell_labels)):
        logger.warning(
            f"{path} has up to {count} words in a cell, but none is a class of the run, so each "
            f"image gets one label. If they are guesses, set --top_k={count}."
        )
        return 1
    return count


def _explain_probabilities(
    cells: set[str], task: Task, metric: str, probabilities: bool | None
) -> str | None:
    """Why the sample's single column needs probabilities, or None if it needs labels."""
    if probabilities:
        return "--probabilities is set"
    if any(re.fullmatch(r"[01]?[.,]\d+", cell) for cell in cells - set(task.classes)):
        return "the sample holds fractions"
    follows_metric = probabilities is None and task.is_binary and not _has_text(cells)
    if follows_metric and metric in PROBABILITY_METRICS:
        return f"the run's metric is {metric}. --noprobabilities writes labels"
    return None


def _has_text(cells: set[str]) -> bool:
    return any(cell and not _NUMBER.fullmatch(cell) for cell in cells)


def _find_class_indices(column_names: list[str], classes: Sequence[str]) -> list[int] | None:
    """Each column's class, if all of them are named after one."""
    for normalize in (str, normalize_column_name):
        indices = {normalize(name): index for index, name in enumerate(classes)}
        if len(indices) == len(classes) and all(normalize(x) in indices for x in column_names):
            return [indices[normalize(name)] for name in column_names]
    return None
