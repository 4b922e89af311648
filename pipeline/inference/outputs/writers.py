"""Writes predictions: tables, embeddings and masks."""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from image_shards import storage
from image_shards.errors import UserError
from image_shards.utils.paths import remove_image_extension
from pipeline.inference.outputs.overwriting import (
    check_mask_output,
    check_table_output,
    record_output,
)
from pipeline.inference.outputs.prediction import OutputOptions, Prediction
from pipeline.tasks.base import Task
from pipeline.utils.csv_writer import open_csv_writer

if TYPE_CHECKING:
    from pipeline.inference.outputs.submission import Submission

# Writes every prediction or none, and returns what it did with those of unreadable images.
Writer = Callable[[Iterable[Prediction]], str]


def choose_writer(
    task: Task,
    output: str,
    options: OutputOptions,
    submission: "Submission | None",
    overwrite: bool,
) -> Writer:
    """Raises UserError if `output` does not suit the run and `options`, or may not be replaced."""
    is_table, is_archive = (output.lower().endswith(x) for x in (".csv", ".npz"))
    is_file = is_table or is_archive or output.lower().endswith((".png", ".npy"))
    if task.is_per_pixel and not (submission or is_file):
        check_mask_output(output, overwrite)
        return partial(_write_masks, output, overwrite)
    if not (is_table or (is_archive and options.embeddings)):
        raise UserError(
            "--output must be a file ending in .csv, for --embeddings also in .npz, or for masks a "
            f"directory, not {output}."
        )
    if options.probabilities and task.is_per_pixel:
        raise UserError(
            f"--probabilities of masks are .npy files, but --output={output} is a table. Name a "
            "directory, without --sample_submission."
        )
    check_table_output(output, overwrite)
    if is_archive:
        return partial(_write_embedding_archive, output)

    def write_table(predictions: Iterable[Prediction]) -> str:
        rows: Iterable[Iterable[Any]]
        if submission:
            rows, fallback = submission.create_rows(predictions)
        elif options.embeddings:
            rows, fallback = _iterate_embedding_rows(predictions), "They have no row"
        else:
            rows, fallback = _iterate_table_rows(predictions, task, options), "Their label is empty"
        with open_csv_writer(output, verbatim=bool(submission)) as write_row:
            for row in rows:
                write_row(row)
        record_output(output, [output])
        return fallback

    return write_table


def _iterate_table_rows(
    predictions: Iterable[Prediction], task: Task, options: OutputOptions
) -> Iterator[list[Any]]:
    probabilities = bool(options.probabilities)
    yield (header := task.get_table_header(["id"], probabilities))
    for image_id, values in predictions:
        if values is None:
            yield [image_id, *[""] * (len(header) - 1)]
            continue
        for row in task.format_table_rows(values, probabilities):
            if options.top_k:
                row[0] = task.format_top_labels(values, options.top_k)
            yield [image_id, *row]


def _iterate_embedding_rows(predictions: Iterable[Prediction]) -> Iterator[list[Any]]:
    readable = ((image_id, values) for image_id, values in predictions if values is not None)
    for index, (image_id, values) in enumerate(readable):
        if not index:
            yield ["id", *(f"embedding_{column}" for column in range(len(values)))]
        yield [image_id, *values]


def _write_embedding_archive(path: str, predictions: Iterable[Prediction]) -> str:
    ids, rows = zip(*(x for x in predictions if x.values is not None), strict=True)
    with storage.write_atomically(path) as local_path, open(local_path, "wb") as file:
        np.savez(file, id=np.array(ids, str), embedding=np.stack(rows))
    record_output(path, [path])
    return "They have no row"


def _write_masks(directory: str, overwrite: bool, predictions: Iterable[Prediction]) -> str:
    """Class indices go to PNG files, and probabilities to .npy files."""
    from PIL import Image

    ids_by_path: dict[str, str] = {}
    # Staged, so that an error at the last image leaves the directory as it was.
    with tempfile.TemporaryDirectory(prefix="shardline-") as staging_directory:
        for prediction in predictions:
            if prediction.values is None:
                continue
            # Ids are users' text, and must not lead outside the directory.
            name = posixpath.normpath("/" + prediction.id).lstrip("/")
            extension = "png" if prediction.values.ndim == 2 else "npy"
            path = storage.join(directory, f"{remove_image_extension(name)}.{extension}")
            if path in ids_by_path:
                raise UserError(
                    f"The masks of {ids_by_path[path]} and {prediction.id} would both be {path}. "
                    "Rename one image, or give --output a .csv file."
                )
            with open(os.path.join(staging_directory, str(len(ids_by_path))), "wb") as file:
                if extension == "png":
                    Image.fromarray(prediction.values).save(file, "png", compress_level=1)
                else:
                    np.save(file, prediction.values)
            ids_by_path[path] = prediction.id
        for path in set(check_mask_output(directory, overwrite)) - ids_by_path.keys():
            storage.remove(path)
        for index, path in enumerate(ids_by_path):
            with storage.write_atomically(path, sync=False) as local_path:
                shutil.move(os.path.join(staging_directory, str(index)), local_path)
    record_output(directory, ids_by_path)
    return "They have no mask file"
