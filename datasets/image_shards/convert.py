"""`convert`, the public entry point of conversion."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Unpack

from image_shards.conversion.converter import ExecutionOptions, convert_source
from image_shards.options import ConvertOptions, parse_options
from image_shards.utils.validation import normalize_options, validate_options

__all__ = ["convert"]


def convert(
    source: str | os.PathLike[str] | Iterable[Any],
    output: str | os.PathLike[str] | None = None,
    *,
    on_bad_image: Literal["fail", "skip"] = "fail",
    runner: str | None = None,
    beam_options: Sequence[str] = (),
    workers: int | None = None,
    **options: Unpack[ConvertOptions],
) -> str:
    """Converts images to shuffled TFRecord shards that TFDS opens.

    An up-to-date dataset is not written again, and an interrupted conversion keeps its shards.

    Args:
        source: A directory, archive, table or array file: a path, gs:// or kaggle:// URI. Or the
            data itself: `(images, targets)` arrays, a DataFrame, an iterable of `(image, target)`
            pairs or dictionaries, such as a Hugging Face dataset, or a mapping of splits.
        output: A directory or gs:// prefix. By default, a directory in the cache.
        on_bad_image: "fail" lists all unreadable images and commits nothing; "skip" records them.
        runner: An Apache Beam runner that encodes the shards instead of local processes.
        beam_options: Beam's pipeline flags.
        workers: The number of local processes. By default, one for each core.
        **options: The options that determine the dataset's content; see `ConvertOptions`.

    Returns:
        The dataset's directory.

    Raises:
        UserError: An option, the source or the output directory is invalid.
    """
    options = parse_options(options)
    is_path = isinstance(source, str | os.PathLike)
    execution: ExecutionOptions = normalize_options(
        {"source": source if is_path else None, "output": output, "on_bad_image": on_bad_image}
        | {"runner": runner, "beam_options": beam_options, "workers": workers}
    )
    validate_options(execution, ExecutionOptions, {"workers": (1, math.inf)})
    return convert_source(options, execution, data=None if is_path else source)
