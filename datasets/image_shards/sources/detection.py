"""Detects the layout of a source and dispatches to its reader."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from image_shards import storage
from image_shards.errors import UserError
from image_shards.formats.table import JSON_LINES_EXTENSIONS, TABLE_EXTENSIONS
from image_shards.options import ConvertOptions, normalize_to_list
from image_shards.resolve import resolve_uri
from image_shards.sources.base import NON_IMAGE_FILES, Example, Source
from image_shards.sources.class_directories import read_class_directories
from image_shards.sources.class_names import apply_class_names, is_class_name_file
from image_shards.sources.containers.cifar import read_cifar_batches
from image_shards.sources.containers.hugging_face import read_embedded_images
from image_shards.sources.containers.idx import read_idx_files
from image_shards.sources.containers.in_memory import read_objects
from image_shards.sources.containers.numpy_files import read_numpy_files
from image_shards.sources.containers.pixel_rows import read_pixel_tables
from image_shards.sources.file_listing import (
    MAX_PREVIEW_IMAGE_COUNT,
    FileListing,
    Files,
    Workspace,
    select_files,
)
from image_shards.sources.masks import coco
from image_shards.sources.masks.class_mapping import assign_classes
from image_shards.sources.masks.content import reject_masks_among_images
from image_shards.sources.masks.known_datasets import KNOWN_DATASETS
from image_shards.sources.masks.labelme import read_labelme_files
from image_shards.sources.masks.pairing import pair_masks
from image_shards.sources.masks.polygons import create_polygon_source
from image_shards.sources.masks.reader import read_mask_files
from image_shards.sources.split_lists import apply_split_lists
from image_shards.sources.tables.join import is_submission, list_tables, list_text_tables
from image_shards.sources.tables.label_conflicts import (
    reject_conflicting_table,
    reject_partial_table,
)
from image_shards.sources.tables.reader import create_table_source, read_tables
from image_shards.sources.tables.sidecars import read_sidecar_labels
from image_shards.sources.task_inference import allows_masks, has_masks, requests_multi_label
from image_shards.sources.unsupported import create_detection_error, create_no_images_error
from image_shards.sources.unused_files import reject_unused_files
from image_shards.utils.paths import get_extension, get_file_name, get_parent_directory
from image_shards.utils.process_pool import ProcessPool
from image_shards.utils.split_names import infer_split
from image_shards.utils.text import format_truncated_list

_COLUMN_OPTIONS = (
    "id_column",
    "label_column",
    "label_separator",
    "group_column",
    "run_order",
    "soft_labels",
)
_PATH_OPTIONS = ("labels", "masks", "class_names")
_KEYWORDS = ("folders", "tables", "none", *(dataset.option_value for dataset in KNOWN_DATASETS))
_SIDECAR_EXTENSIONS = (*TABLE_EXTENSIONS, "txt", "md", "json", "xml", "yaml", "yml", "")


def list_input_paths(path: str, options: ConvertOptions) -> list[str]:
    """Returns `path` and every other file or directory that `options` make the dataset read."""
    names = [name for option in _PATH_OPTIONS for name in _get_paths(options, option)]
    return [path, *(resolved for name in names if (resolved := _resolve_path(name, path)))]


def read_source(
    path: str, options: ConvertOptions, workspace: Workspace, pool: ProcessPool
) -> Source:
    """Reads the examples of a source.

    Args:
        path: A directory, an archive or a container file.
        options: The conversion options, already validated.
        workspace: Must stay open while the examples' byte ranges are in use.
        pool: Worker processes for passes over masks and polygons.

    Returns:
        A source with at least one example.

    Raises:
        UserError: The layout is unsupported or ambiguous, contradicts `options`, or has a file of
            annotations that would be ignored.
    """
    listing = workspace.get_listing(path, normalize_to_list(options.get("exclude")))
    return _SourceReader(listing, options, workspace, pool).read_source()


def read_object_source(
    data: Any, options: ConvertOptions, workspace: Workspace, pool: ProcessPool
) -> Source:
    """Like `read_source`, for the Python objects that `in_memory.read_objects` accepts."""
    if option := next(
        (o for o in ("labels", "masks", "exclude", "split_lists") if o in options), None
    ):
        raise UserError(f"{option} applies only if source is a path. Put the targets in the data.")
    reader = _SourceReader(FileListing("source", {}, {}), options, workspace, pool)
    return reader.finalize_source(read_objects(data, options, workspace))


def read_unlabeled(path: str, workspace: Workspace) -> list[Example]:
    """Lists every image of a source for prediction.

    Args:
        path: A directory, an archive or a container file.
        workspace: Must stay open while the examples' byte ranges are in use.

    Returns:
        Each image, with the id and split that conversion assigns if the layout is unambiguous.

    Raises:
        UserError: `path` contains no readable images.
    """
    listing = workspace.get_listing(path)

    def read_examples(labels: str) -> list[Example]:
        options: ConvertOptions = {"labels": labels, "unused_files": "ignore"}
        return _SourceReader(listing, options, workspace, ProcessPool(1)).read_source().examples

    try:
        if pairing := pair_masks(listing, None):
            listing = FileListing(path, pairing.images, {})
        else:
            examples = read_examples("tables")
            # Images that conversion would omit still get a prediction.
            included = {example.image for example in examples}
            return examples + [
                Example(name, infer_split(get_parent_directory(name)) or "", image, None)
                for name, image in listing.images.items()
                if image not in included
            ]
    except UserError:
        if not listing.images:
            return read_examples("folders")
    return [
        Example(name, infer_split(get_parent_directory(name)) or "train", image, None)
        for name, image in listing.images.items()
    ]


@dataclass
class _SourceReader:
    """Tries the readers from the most explicit layout to the least."""

    listing: FileListing
    options: ConvertOptions
    workspace: Workspace
    pool: ProcessPool

    def read_source(self) -> Source:
        if "masks" in self.options:
            if self._labels not in ([], ["tables"]):
                raise UserError("--labels and --masks are mutually exclusive. Set only one.")
            masks = self._list_option_files("masks", self.options["masks"])
            source = read_mask_files(self.listing, masks, self.options, self.pool)
        else:
            source = self._read_containers() or self._read_annotations()
        source = source or self._read_directories()
        if not source.has_table and (flag := next(filter(self.options.get, _COLUMN_OPTIONS), None)):
            raise UserError(f"--{flag} needs a table that lists the images. Set --labels to one.")
        return self.finalize_source(source)

    def finalize_source(self, source: Source) -> Source:
        """Applies the files of splits and class names, and checks that no other is ignored."""
        listing, options = self.listing, self.options
        self.workspace.flush()
        if not source.examples:
            raise UserError(f"{listing.path} has no image with a label. {_format_findings(source)}")
        if has_masks(source) and not source.classes:
            assign_classes(source, {}, options, self.pool)
        if source.classes and listing.images and not source.has_listed_splits:
            apply_split_lists(source, listing, options)
        if options.get("class_names") == "none":
            source.used_files.update(filter(is_class_name_file, listing.non_image_files))
        else:
            apply_class_names(source, listing, self._get_explicit_files("class_names"))
        if "unused_files" not in options:
            reject_unused_files(source, listing, options)
            if listing.images and not has_masks(source) and not source.has_table:
                reject_masks_among_images(listing, source)
        if listing.images:
            source.findings[NON_IMAGE_FILES] = [
                name
                for name in listing.non_image_files
                if name not in source.used_files and get_extension(name) not in _SIDECAR_EXTENSIONS
            ]
        return source

    def _read_containers(self) -> Source | None:
        listing, options, workspace = self.listing, self.options, self.workspace
        if len(listing.images) > MAX_PREVIEW_IMAGE_COUNT:
            return None
        tables = {
            n: file
            for n, file in list_tables(listing).items()
            if not is_submission(n) and get_extension(n) not in JSON_LINES_EXTENSIONS
        }
        source = read_embedded_images(
            listing.non_image_files, self._label_files, options, workspace
        )
        if not source and not listing.images:
            source = read_pixel_tables(tables, self._label_files, options, workspace)
        return source

    def _read_annotations(self) -> Source | None:
        """Reads images with mask files, tables, polygons or label sidecars."""
        listing, options = self.listing, self.options
        if not listing.images or self._labels == ["folders"]:
            return None
        if self._label_files:
            return self._read_json_annotations(self._label_files) or read_tables(
                listing, list_tables(listing), self._label_files, options
            )
        if allows_masks(options) and (source := read_mask_files(listing, None, options, self.pool)):
            return source
        source = self._read_detected_tables(list_tables(listing))
        if not source and not self._labels:
            source = self._read_json_annotations(listing.non_image_files)
            source = source or read_sidecar_labels(listing, options)
        return source

    def _read_detected_tables(self, tables: Files) -> Source | None:
        source = read_tables(self.listing, tables, {}, self.options) if tables else None
        if source:
            reject_partial_table(source, self.listing)
            if source.label_tables and not self._labels and "label_column" not in self.options:
                reject_conflicting_table(source, self.listing)
        return source

    def _read_json_annotations(self, files: Files) -> Source | None:
        listing, options = self.listing, self.options
        if coco_files := coco.read_coco_files(files, listing):
            if coco.has_polygons(coco_files) and allows_masks(options):
                drawings = coco.convert_to_drawings(coco_files)
                return create_polygon_source(drawings, listing, self.workspace, self.pool)
            has_objects = any(file.count_annotations("bbox") for file in coco_files)
            if requests_multi_label(options) or (
                not has_objects
                and any(file.count_annotations("category_id") for file in coco_files)
            ):
                source = create_table_source(coco.convert_to_tables(coco_files), listing, options)
                source.used_files.update(file.name for file in coco_files)
                return source
            if has_objects and self._label_files:
                raise create_detection_error(coco_files[0].name)
        elif allows_masks(options) and (shapes := read_labelme_files(files, listing, self.pool)):
            return create_polygon_source(shapes, listing, self.workspace, self.pool)
        return None

    def _read_directories(self) -> Source:
        """Reads array files, or images whose paths contain their classes."""
        listing, options, workspace = self.listing, self.options, self.workspace
        if len(listing.images) <= MAX_PREVIEW_IMAGE_COUNT and (
            source := read_idx_files(listing, workspace)
            or read_cifar_batches(listing, workspace)
            or read_numpy_files(listing, options, workspace)
        ):
            return source
        if not listing.images:
            raise create_no_images_error(listing)
        try:
            source = read_class_directories(
                listing, options.get("class_level"), reports_levels=True
            )
        except UserError:
            if table_source := self._read_text_tables():
                return table_source
            if "unused_files" not in options:  # An unread annotation format is the true cause.
                reject_unused_files(Source("", []), listing, options)
                reject_masks_among_images(listing)
            raise
        return source if source.classes else self._read_text_tables() or source

    def _read_text_tables(self) -> Source | None:
        """For images with no other labels, reads `.txt` and `.json` files as tables."""
        if self._labels == ["folders"]:
            return None
        if source := self._read_detected_tables(list_text_tables(self.listing)):
            return source
        for name in list_tables(self.listing) if not self._labels else ():
            if re.search(r"(?i)train|label", get_file_name(name)):
                raise UserError(
                    f"No row of {name} gives a label to an image in {self.listing.path}, which has "
                    f"{format_truncated_list(self.listing.images, 3)}. Correct the table, or set "
                    "--labels=folders."
                )
        return None

    @cached_property
    def _labels(self) -> list[str]:
        return normalize_to_list(self.options.get("labels"))

    @cached_property
    def _label_files(self) -> Files:
        return self._get_explicit_files("labels")

    def _get_explicit_files(self, option: str) -> Files:
        """Returns the option's non-image files, under their names in the source where possible."""
        files: Files = {}
        for path in _get_paths(self.options, option):
            files |= self._list_option_files(option, path).non_image_files
        if not files:
            return files
        names = {
            file.path: name
            for name, file in self.listing.non_image_files.items()
            if file.offset is None
        }
        return {
            names.get(file.path, name) if file.offset is None else name: file
            for name, file in files.items()
        }

    def _list_option_files(self, option: str, value: str) -> FileListing:
        """Lists a path, or else the files of the source that match `value` as a pattern."""
        listing = self.listing
        if path := _resolve_path(value, listing.path):
            return self.workspace.get_listing(path, normalize_to_list(self.options.get("exclude")))
        images = select_files(listing.images, [value])
        non_image_files = select_files(listing.non_image_files, [value])
        if not images and not non_image_files:
            raise UserError(
                f"--{option}={value} exists neither in the working directory nor in {listing.path}."
            )
        return FileListing(listing.path, images, non_image_files)


def _get_paths(options: ConvertOptions, option: str) -> list[str]:
    values: Any = options.get(option)
    return [value for value in normalize_to_list(values) if value not in _KEYWORDS]


def _resolve_path(name: str, source_path: str) -> str | None:
    """Returns the first that exists of `name` as given and `name` relative to the source."""
    return next(filter(storage.exists, [resolve_uri(name), storage.join(source_path, name)]), None)


def _format_findings(source: Source) -> str:
    return " ".join(
        f"{heading.capitalize()}: {format_truncated_list(items)}."
        for heading, items in source.findings.items()
        if items
    )
