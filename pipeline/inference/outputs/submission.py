"""Fills in a Kaggle sample submission: its columns, its ids and its row order."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from image_shards.utils.text import format_truncated_list
from pipeline.inference.outputs.id_matching import match_ids
from pipeline.inference.outputs.prediction import OutputOptions, Prediction
from pipeline.inference.outputs.sample_table import read_sample
from pipeline.inference.outputs.submission_content import choose_content
from pipeline.tasks.base import Task


class Submission:
    """The sample at `path`, for a run that was selected by `metric`.

    Raises:
        UserError: The sample is unreadable, or its columns suit neither `task` nor `options`.
    """

    def __init__(self, path: str, task: Task, metric: str, options: OutputOptions) -> None:
        self._task, self._sample = task, read_sample(path, task)
        self._format_cells, self.description = choose_content(self._sample, task, metric, options)

    def match_ids(self, image_ids: list[str]) -> list[int]:
        """Returns, for each row, the index of the image that it names. Raises UserError."""
        description = f"the column {self._sample.id_name} of {self._sample.path}"
        return match_ids(self._sample.image_ids, image_ids, description)

    def create_rows(self, predictions: Iterable[Prediction]) -> tuple[list[Iterable[Any]], str]:
        """Returns the header and rows, and a description of the fallback for unreadable images."""
        ids, cells = [], []
        value_sum, readable_count = np.zeros(len(self._task.classes)), 0
        for image_id, values in predictions:
            ids.append(image_id)
            cells.append([] if values is None else self._format_cells(values))
            if values is not None and not self._task.is_per_pixel:
                value_sum += values
                readable_count += 1
        if self._task.is_per_pixel:
            fallback, description = [""] * len(max(cells, key=len)), "an empty mask"
        else:
            fallback = self._format_cells((value_sum / readable_count).astype(np.float32))
            listed = format_truncated_list(fallback)
            description = f"the mean prediction of the other images ({listed})"
        rows = self._fill_columns([cells[index] or fallback for index in self.match_ids(ids)])
        return rows, f"A submission needs every row, so theirs hold {description}"

    def _fill_columns(self, row_cells: list[list[Any]]) -> list[Iterable[Any]]:
        sample, columns = self._sample, dict(self._sample.columns)
        if sample.row_classes:
            row_cells = [
                [dict(zip(self._task.classes, cells, strict=True)).get(name, "")]
                for cells, name in zip(row_cells, sample.row_classes, strict=True)
            ]
        for index, name in enumerate(sample.value_names):
            # Some scorers, such as SIIM's, take -1 for an empty mask.
            empty = "-1" if self._task.is_per_pixel and "-1" in columns[name] else ""
            columns[name] = [empty if row[index] == "" else row[index] for row in row_cells]
        return [list(columns), *zip(*columns.values(), strict=True)]
