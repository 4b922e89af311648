"""Rejects a table that was not named with --labels and may not contain the true labels."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from image_shards.errors import UserError
from image_shards.sources.base import FILES_WITHOUT_ROW, Annotation, Source
from image_shards.sources.class_directories import FILE_NAME_LAYOUT, read_class_directories
from image_shards.sources.file_listing import FileListing
from image_shards.utils.paths import casefold_name, get_file_name, get_parent_directory
from image_shards.utils.split_names import has_class_directories, parse_split_name
from image_shards.utils.text import format_truncated_list

_PREDICTIONS_NAME = re.compile(r"(?i)predict|(^|[\W_])preds?([\W_]|$)")
# Large downloads are divided into directories such as `images_001` or `HAM10000_images_part_1`.
_PART_NAME = re.compile(r"(?i)(.*[\W_])?(part|batch|chunk|shard|fold(er)?|images?|imgs?)[\W_]?\d+")


class _LabelPair(NamedTuple):
    file: str
    directory_label: str
    table_label: str


def reject_partial_table(source: Source, listing: FileListing) -> None:
    """Raises UserError if the table omits most images, and those are in class directories."""
    unlisted_files = source.findings.get(FILES_WITHOUT_ROW, [])
    if len(unlisted_files) > len(source.examples) and has_class_directories(unlisted_files):
        raise UserError(
            f"{listing.path} has {source.layout} for only {len(source.examples):,} of its "
            f"{len(listing.images):,} images. Set --labels to the table, or set --labels=folders."
        )


def reject_conflicting_table(source: Source, listing: FileListing) -> None:
    """Raises UserError if a table contradicts the class directories or may be model output."""
    remedy = (
        f"Set --labels=folders or --labels={source.label_tables[0]}. For a command without "
        "--labels, move the table away or convert the source first."
    )
    pairs = _pair_labels(source, listing)
    if conflicts := _find_conflicts(pairs):
        raise UserError(
            f"In {listing.path}, {format_truncated_list(source.label_tables)} disagrees with the "
            f"class directories about {len(conflicts):,} of {len(pairs):,} images: it labels "
            f"{conflicts[0].file} as {conflicts[0].table_label!r}. {remedy}"
        )
    label_count = sum(example.target is not None for example in source.examples)
    for name in source.label_tables:
        if _PREDICTIONS_NAME.search(get_file_name(name)) and len(pairs) < label_count:
            raise UserError(
                f"In {listing.path}, {name} may contain predictions, not labels. {remedy}"
            )


def _pair_labels(source: Source, listing: FileListing) -> list[_LabelPair]:
    """Returns a pair for each image that has both a class directory and a class in `source`."""
    try:
        directory_source = read_class_directories(listing)
    except UserError:  # The directories are not classes, or their depth is ambiguous.
        if not has_class_directories(listing.images):
            return []
        classes = {
            image: (name, get_file_name(get_parent_directory(name)))
            for name, image in listing.images.items()
            if not parse_split_name(get_parent_directory(name))
        }
        is_unambiguous = False
    else:
        classes = {e.image: (e.id, str(e.target)) for e in directory_source.examples if e.target}
        is_unambiguous = directory_source.layout != FILE_NAME_LAYOUT
    pairs = [
        _LabelPair(*classes[example.image], _format_label(example.target))
        for example in source.examples
        if isinstance(example.target, str | frozenset) and example.image in classes
    ]
    if _get_keys(label for _, label in classes.values()) & _get_keys(source.classes):
        return pairs
    directories = {pair.directory_label for pair in pairs}
    are_parts = all(map(_PART_NAME.fullmatch, directories))
    return pairs if is_unambiguous and len(directories) > 1 and not are_parts else []


def _find_conflicts(pairs: list[_LabelPair]) -> list[_LabelPair]:
    """A table may rename the classes one to one, as from `n01440764` to `tench`."""
    mappings = dict.fromkeys((pair.directory_label, pair.table_label) for pair in pairs)
    directory_keys = _get_keys(directory for directory, _ in mappings)
    consistent = {mapping for mapping in mappings if len(_get_keys(mapping)) == 1}
    used_directories, used_labels = ({mapping[side] for mapping in consistent} for side in (0, 1))
    for directory, label in mappings:
        is_unused = directory not in used_directories and label not in used_labels
        if is_unused and not _get_keys([label]) & directory_keys:
            consistent.add((directory, label))
            used_directories.add(directory)
            used_labels.add(label)
    return [pair for pair in pairs if (pair.directory_label, pair.table_label) not in consistent]


def _format_label(target: Annotation) -> str:
    return " ".join(sorted(target)) if isinstance(target, frozenset) else str(target)


def _get_keys(labels: Iterable[str]) -> set[str]:
    return {casefold_name(label).replace("_", " ") for label in set(labels)}
