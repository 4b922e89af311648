"""Parses COCO JSON: polygons and run lengths, or the image-level categories of iNaturalist."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

from image_shards.errors import UserError
from image_shards.formats.table import format_cell
from image_shards.sources.file_listing import FileListing, Files
from image_shards.sources.masks.polygons import Drawing, Drawings, Shape
from image_shards.sources.tables.image_index import ImageIndex
from image_shards.sources.tables.join import Table
from image_shards.storage.byte_ranges import read_range
from image_shards.utils.paths import get_file_name, get_parent_directory
from image_shards.utils.split_names import SPLITS, infer_split
from image_shards.utils.text import normalize_class_name

_MAX_CANDIDATE_COUNT = 64  # With more JSON files than this, most belong to single images.
_BACKGROUND_NAMES = ("background", "_background_", "__background__")


class CocoFile(NamedTuple):
    """One annotation file, joined to the source's images."""

    name: str
    categories: dict[Any, str]  # Names by id, in the order of the ids.
    images: list[tuple[str, dict[str, Any], list[dict[str, Any]]]]  # File, record and annotations.
    unmatched_names: list[str]

    def count_annotations(self, key: str) -> int:
        """Returns how many annotations have a non-empty `key`."""
        return sum(bool(item.get(key)) for _, _, items in self.images for item in items)

    def get_split(self, image_name: str) -> str:
        """Returns the split in this file's name, the image's path or this file's path."""
        paths = get_file_name(self.name), get_parent_directory(image_name), self.name
        return next(filter(None, map(infer_split, paths)), "train")


def read_coco_files(files: Files, listing: FileListing) -> list[CocoFile]:
    """Returns the COCO files among `files` that annotate images of `listing`.

    Raises:
        UserError: A COCO file is malformed, or two annotate the same image.
    """
    names = sorted((n for n in files if n.endswith(".json")), key=lambda n: -files[n].size)
    coco_files, index = [], None
    for name in sorted(names[:_MAX_CANDIDATE_COUNT]):
        data = read_range(files[name])
        if not all(key in data for key in (b'"images"', b'"categories"', b'"file_name"')):
            continue
        index = index or ImageIndex(list(listing.images))
        try:
            coco_file = _parse_file(name, json.loads(data), index)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{name} is not valid COCO JSON ({error!r}).") from None
        coco_files += [coco_file] if coco_file.images else []
    owners: dict[str, str] = {}
    for coco_file in coco_files:
        for image_name, _, annotations in coco_file.images:
            if annotations and owners.setdefault(image_name, coco_file.name) != coco_file.name:
                raise UserError(
                    f"Both {owners[image_name]} and {coco_file.name} annotate {image_name}. Name "
                    "one file for each split with --labels."
                )
    return coco_files


def has_polygons(coco_files: list[CocoFile]) -> bool:
    """Returns whether most objects have a segmentation, rather than only a box."""
    polygon_count = sum(file.count_annotations("segmentation") for file in coco_files)
    return polygon_count > sum(file.count_annotations("bbox") for file in coco_files) / 2


def convert_to_drawings(coco_files: list[CocoFile]) -> Drawings:
    """Returns the shapes of each image. Smaller objects cover larger ones, and a box is void."""
    drawings: dict[str, Drawing] = {}
    for file in coco_files:
        is_annotated = any(annotations for _, _, annotations in file.images)
        for name, record, annotations in file.images:
            split = file.get_split(name)
            if annotations or (name not in drawings and (is_annotated or split != "test")):
                ordered = sorted(
                    annotations, key=lambda a: (bool(a.get("segmentation")), -(a.get("area") or 0))
                )
                shapes = [_convert_annotation(item, file.categories) for item in ordered]
                size = int(record.get("height") or 0), int(record.get("width") or 0)
                drawings[name] = Drawing(name, split, *size, shapes)
    names = [file.name for file in coco_files]
    return Drawings(
        f"COCO polygons from {', '.join(names)}",
        list(drawings.values()),
        [name for file in coco_files for name in file.categories.values()],
        set(names),
        [name for file in coco_files for name in file.unmatched_names],
    )


def convert_to_tables(coco_files: list[CocoFile]) -> list[Table]:
    """Returns tables whose label column has the categories of each image."""
    tables = []
    for file in coco_files:
        names = [name for name, _, _ in file.images]
        cells = [
            format_cell(sorted({file.categories[item["category_id"]] for item in annotations}))
            for _, _, annotations in file.images
        ]
        splits = list(map(file.get_split, names))
        tables.append(
            Table(file.name, names, names, splits, {"label": cells}, file.unmatched_names)
        )
    return sorted(tables, key=lambda table: SPLITS.index(table.splits[0]))


def _parse_file(name: str, content: Any, index: ImageIndex) -> CocoFile:
    annotations = defaultdict(list)
    for annotation in content.get("annotations", ()):
        annotations[annotation["image_id"]].append(annotation)
    used_ids = {item["category_id"] for items in annotations.values() for item in items}
    categories = {}
    # Roboflow lists the project's name as an unused supercategory.
    supercategories = {c.get("supercategory") for c in content["categories"] if c["id"] != 0}
    for category in sorted(content["categories"], key=lambda category: category["id"]):
        is_root = category["id"] == 0 and category["name"] in supercategories
        if category["id"] in used_ids or not is_root:
            class_name = normalize_class_name(str(category["name"]))
            is_background = class_name.lower() in _BACKGROUND_NAMES
            categories[category["id"]] = "background" if is_background else class_name
    if unknown_ids := used_ids - categories.keys():
        raise ValueError(f"no category has the id {unknown_ids.pop()}")
    coco_file = CocoFile(name, categories, [], [])
    split = infer_split(name) or "train"
    for record in content["images"]:
        file_name = record["file_name"]
        if image_name := index.find_file(file_name, split, name):
            coco_file.images.append((image_name, record, annotations.get(record["id"], [])))
        else:
            coco_file.unmatched_names.append(file_name)
    return coco_file


def _convert_annotation(annotation: dict[str, Any], categories: dict[Any, str]) -> Shape:
    if segmentation := annotation.get("segmentation"):
        is_flat = isinstance(segmentation, list) and not isinstance(segmentation[0], list)
        return (
            categories[annotation["category_id"]],
            "coco",
            [segmentation] if is_flat else segmentation,
        )
    x, y, width, height = annotation.get("bbox") or (0, 0, 0, 0)
    return None, "coco", [[x, y, x + width, y, x + width, y + height, x, y + height]]
