"""Reconciles --task with a source's labels. No other module of `sources` compares task names."""

import re
from collections.abc import Callable

from image_shards.dataset import TaskName
from image_shards.errors import UserError
from image_shards.formats.targets import TARGET_CODECS
from image_shards.options import ConvertOptions
from image_shards.sources.base import Annotation, Source
from image_shards.sources.numeric_cells import find_common_unit, is_number, parse_numbers
from image_shards.utils.text import format_truncated_list

_MAX_UNCHECKED_CLASS_COUNT = 20
_MAX_GRADE_COUNT = 11  # From 0 to 10.
_QUANTITY_WORD = re.compile(
    r"(bone)?age|price|cost|value|amount|count|score|rating|year|month|day|weight|height|length"
    r"|width|size|area|volume|mass|angle|speed|distance|depth|temperature|percent(age)?|bmi|yield"
)
_CLASS_WORD = re.compile(r"(class|category|label|species)?id|class|category|code|index|idx")


def has_masks(source: Source) -> bool:
    """Returns whether the targets of `source` are masks."""
    return TARGET_CODECS[source.task].is_mask


def has_classes(source: Source) -> bool:
    """Returns whether `source.classes` are classes, rather than regression targets."""
    return source.task != "regression"


def allows_masks(options: ConvertOptions) -> bool:
    """Returns whether --task is unset or asks for masks."""
    return "task" not in options or TARGET_CODECS[options["task"]].is_mask


def requests_regression(options: ConvertOptions) -> bool:
    """Returns whether --task asks for numeric targets."""
    return options.get("task") == "regression"


def requests_multi_label(options: ConvertOptions) -> bool:
    """Returns whether --task asks for a set of labels for each image."""
    return options.get("task") == "multi_label"


def requests_single_label(options: ConvertOptions) -> bool:
    """Returns whether --task asks for exactly one class for each image."""
    return options.get("task") == "single_label"


def _create_number_converter(source: Source) -> Callable[[str], Annotation]:
    values = parse_numbers(source.classes, f"The list of labels ({source.layout})")
    source.classes = ("target",)
    return lambda name: (values[name],)


# By the source's task and the requested one: from a source to a function of a class name.
_TARGET_CONVERTERS: dict[tuple[str, str], Callable[[Source], Callable[[str], Annotation]]] = {
    ("single_label", "multi_label"): lambda _: lambda name: frozenset([name]),
    ("single_label", "regression"): _create_number_converter,
}


def apply_task(source: Source, task: TaskName | None) -> None:
    """Converts the targets of `source` to those of `task`, in place.

    Args:
        source: The parsed source.
        task: The value of --task, or None to keep the detected task.

    Raises:
        UserError: The targets cannot be converted to `task`, or `task` is None and the class names
            look like measurements.
    """
    if task is None:
        _reject_quantities(source)
    elif create_converter := _TARGET_CONVERTERS.get((source.task, task)):
        convert_target = create_converter(source)
        source.task = task
        source.examples = [
            example._replace(target=convert_target(example.target))
            if isinstance(example.target, str)
            else example
            for example in source.examples
        ]
    elif task != source.task:
        remedy = "Set --masks" if TARGET_CODECS[task].is_mask else "Check the labels"
        raise UserError(
            f"--task is {task}, but the source is {source.task} ({source.layout}). {remedy}, or "
            "omit --task."
        )


def _reject_quantities(source: Source) -> None:
    if source.task != "single_label" or source.label_column is None:
        return
    unit = find_common_unit(source.classes)
    numbers = [name for name in source.classes if is_number(name.removesuffix(unit))]
    if len(numbers) < max(10, 0.9 * len(source.classes)):
        return
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", source.label_column).lower())
    is_quantity = any(_QUANTITY_WORD.fullmatch(word.removesuffix("s")) for word in words)
    integers = [int(number) for number in numbers if number.isdecimal()]
    are_integers = len(integers) == len(numbers)
    if are_integers and words and _CLASS_WORD.fullmatch(words[-1]):
        return
    # Class indices start at 0 or 1 and are nearly contiguous.
    are_indices = are_integers and min(integers) <= 1 and len(integers) >= 0.9 * max(integers)
    example_count = sum(example.target is not None for example in source.examples)
    are_repeated = example_count >= 2 * len(numbers)
    if len(numbers) <= (_MAX_GRADE_COUNT if is_quantity else _MAX_UNCHECKED_CLASS_COUNT):
        are_classes = are_repeated or (are_indices and not is_quantity)
    else:
        are_classes = are_repeated and are_indices and not is_quantity
    if not are_classes:
        raise UserError(
            f"The labels ({source.label_column}) are {len(numbers):,} distinct numbers for "
            f"{example_count:,} images, such as {format_truncated_list(numbers, 3)}. If they are "
            "measurements, convert with --task=regression; if each number is a class, with "
            "--task=single_label. Otherwise set another --label_column."
        )
