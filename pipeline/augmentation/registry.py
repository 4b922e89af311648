"""The transforms that `--augment` names. Keras is not imported."""

from typing import NamedTuple

from image_shards.utils.validation import check_choice
from pipeline.utils.plugins import is_plugin

# Stored runs drew these rows of one random stream, and resume exactly only with the same values.
SHARED_STREAM_ROW_COUNT = 12


class TransformSpec(NamedTuple):
    """Describes one transform.

    Attributes:
        names: The values of `--augment` that enable it. Several share one pass over the pixels.
        function: A `base.Transform`, as `module:function` in this package.
        random_value_count: The uniform random values that it needs for each example.
        shared_stream_offset: Its first row in the shared stream. None gives it its own stream.
    """

    names: tuple[str, ...]
    function: str
    random_value_count: int = 0
    shared_stream_offset: int | None = None


# In the order of application.
TRANSFORMS = (
    TransformSpec(("flip",), "geometric:flip_horizontally"),
    TransformSpec(("vertical_flip",), "geometric:flip_vertically", 1),
    TransformSpec(("resized_crop",), "geometric:crop_and_resize", 4),
    TransformSpec(("shift", "scale"), "geometric:shift_and_scale", 3, 0),
    TransformSpec(("rotate",), "shear:rotate_examples", 1),
    TransformSpec(("randaugment",), "randaugment:apply_randaugment", 4),
    TransformSpec(("colour",), "color:jitter_color", 3, 3),
    TransformSpec(("cutout",), "regions:apply_cutout", 2, 6),
    TransformSpec(("mixup", "cutmix"), "regions:apply_mixup_cutmix", 4, 8),
)
AUGMENTATION_NAMES = tuple(name for spec in TRANSFORMS for name in spec.names)


def parse_augmentations(text: str) -> tuple[str, ...]:
    """Returns the names in a value of `--augment`. Raises UserError for an unknown one."""
    names = tuple(name for name in map(str.strip, text.split(",")) if name not in ("none", ""))
    for name in names:
        if not is_plugin(name):
            check_choice("--augment", name, AUGMENTATION_NAMES)
    return names
