"""The components from which each task builds its part of the report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from pipeline.reporting.html import render_table
from pipeline.reporting.images import overlay_heat_map, render_image
from pipeline.types import HardExample

MAX_MATRIX_CLASSES = 24
MAX_TABLE_CLASSES = 200


def render_class_table(per_class: Mapping[str, Mapping[str, Any]]) -> str:
    """Each class's metrics. Of many classes, those with the lowest F1 are shown."""
    names = list(per_class)
    if len(names) > MAX_TABLE_CLASSES:
        names = sorted(names, key=lambda name: per_class[name]["f1"])[:MAX_TABLE_CLASSES]
    first_column = "class" if len(names) == len(per_class) else "weakest classes"
    rows = [[name, *per_class[name].values()] for name in names]
    return render_table([first_column, *per_class[names[0]]], rows)


def render_confusion_matrix(
    confusion: Counter[tuple[int, int]], classes: Sequence[str], as_pixel_percentage: bool = False
) -> str:
    """`confusion` counts each pair of true and predicted class index."""
    support, errors = Counter[int](), Counter[int]()
    for (label, prediction), count in confusion.items():
        support[label] += count
        errors.update({label: count, prediction: count} if label != prediction else {})
    indices = sorted(sorted(range(len(classes)), key=lambda i: -errors[i])[:MAX_MATRIX_CLASSES])
    cells = ["<tr><th></th>" + "".join(f"<th>{escape(classes[i])}</th>" for i in indices)]
    for label in indices:
        cells.append(f"<tr><th>{escape(classes[label])}</th>")
        for prediction in indices:
            count = confusion[label, prediction]
            fraction = count / max(1, support[label])
            style = f"background:rgb(37 99 235/{fraction**0.5:.2f});"
            style += "color:white" * (fraction > 0.4)
            value = round(100 * fraction) if as_pixel_percentage else count
            cells.append(f"<td style='{style}'>{value or ''}</td>")
    note = "Rows are true classes, columns predicted ones"
    note += ", in % of pixels" * as_pixel_percentage
    note += ". Only the most confused are shown" * (len(indices) < len(classes))
    return f"<figure><table class=matrix>{''.join(cells)}</table><small>{note}.</small></figure>"


def render_error_example(
    example: HardExample, prediction: str, label: str, detail: str = ""
) -> str:
    """An image and any heat map, captioned with the prediction, the true label and the id."""
    images, style = render_image(example.image), "mistake"
    if example.heat_map is not None:
        images += render_image(overlay_heat_map(example.image, example.heat_map))
        style = "pair"
    return (
        f"<figure class={style}>{images}<figcaption>"
        f"<b>{escape(prediction)}</b> {escape(detail)}<br>true: {escape(label)}<br>"
        f"<small>{escape(example.id)}</small></figcaption></figure>"
    )


def render_example(images: Sequence[np.ndarray], caption: str) -> str:
    """Versions of one image, stacked vertically."""
    elements = "".join(map(render_image, images))
    return f"<figure class=example>{elements}<figcaption>{escape(caption)}</figcaption></figure>"


def render_legend(classes: Sequence[str]) -> str:
    """The color of each class in masks."""
    from image_shards.imaging.overlay import PALETTE

    entries = (
        f"<i class=swatch style='background:#{PALETTE[i].tobytes().hex()}'></i>{escape(name)} "
        for i, name in enumerate(classes)
    )
    return f"<p>{''.join(entries)}</p>"


def render_mask_overlays(examples: Sequence[HardExample], classes: Sequence[str]) -> list[str]:
    """A legend, then each image beside its true and its predicted mask."""
    from image_shards.imaging.overlay import overlay_mask

    figures = [render_legend(classes)]
    for example in examples:
        masks = (example.label, example.prediction)
        images = [example.image, *(overlay_mask(example.image, mask) for mask in masks)]
        figures.append(
            f"<figure class=masks>{''.join(map(render_image, images))}<figcaption>"
            f"{escape(example.id)}: image, label, prediction</figcaption></figure>"
        )
    return figures
