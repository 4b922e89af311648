"""Builds a source from images and their mask files."""

from image_shards.errors import UserError
from image_shards.options import ConvertOptions
from image_shards.sources.base import (
    IMAGES_WITHOUT_MASK,
    IMAGES_WITHOUT_SPLIT,
    MASKS_WITHOUT_IMAGE,
    Example,
    Source,
)
from image_shards.sources.file_listing import FileListing
from image_shards.sources.masks.class_mapping import assign_classes, read_color_table
from image_shards.sources.masks.pairing import pair_masks
from image_shards.sources.split_lists import read_split_lists
from image_shards.utils.paths import get_common_directory, get_file_name, get_parent_directory
from image_shards.utils.process_pool import ProcessPool
from image_shards.utils.split_names import infer_split


def read_mask_files(
    listing: FileListing,
    explicit_masks: FileListing | None,
    options: ConvertOptions,
    pool: ProcessPool,
) -> Source | None:
    """Reads images whose masks are image files.

    Args:
        listing: The source's files.
        explicit_masks: The files of --masks, or None to detect masks in `listing`.
        options: The conversion options.
        pool: Worker processes for the pass over the masks.

    Returns:
        A segmentation source, or None if no masks are given or detected.

    Raises:
        UserError: The masks cannot be paired, or their values are not classes.
    """
    if not (pairing := pair_masks(listing, explicit_masks)):
        return None
    images, masks, mask_names = pairing
    files = (explicit_masks.non_image_files if explicit_masks else {}) | listing.non_image_files
    lists = read_split_lists(files, images, options, mask_names)
    source = Source("images with masks", [], "segmentation", has_listed_splits=True)
    without_mask, without_split, prefix_length = [], [], len(get_common_directory(images))
    for name, image in images.items():
        split = infer_split(get_parent_directory(name)[prefix_length:]) or lists.splits.get(name)
        mask = masks[mask_names[name]] if name in mask_names else None
        if not mask and split != "test":
            without_mask.append(name)
        elif lists.splits and not split:
            without_split.append(name)
        else:
            source.examples.append(Example(name, split or "train", image, mask))
    if {example.split for example in source.examples} == {"test"}:
        _reject_anomaly_layout(listing.path, without_mask, source.examples[0].id)
    source.findings = {
        IMAGES_WITHOUT_MASK: without_mask,
        MASKS_WITHOUT_IMAGE: sorted(masks.keys() - set(mask_names.values())),
        IMAGES_WITHOUT_SPLIT: without_split,
    }
    table_name, table = read_color_table(files)
    # Each split's directory may have a copy of the table.
    table_copies = [n for n in files if get_file_name(n) == get_file_name(table_name or "")]
    source.used_files = {*lists.used_files, *table_copies}
    root = (explicit_masks or listing).path
    if dataset := assign_classes(source, table, options, pool, root, mask_names.values()):
        source.used_files.update(filter(dataset.auxiliary_files.search, files))
        if not dataset.has_test_masks:
            source.examples = [
                e._replace(target=None) if e.split == "test" else e for e in source.examples
            ]
    return source


def _reject_anomaly_layout(path: str, without_mask: list[str], test_image: str) -> None:
    if any(infer_split(get_parent_directory(name)) == "train" for name in without_mask):
        parts = test_image.split("/")
        depth = next((n + 1 for n, part in enumerate(parts) if infer_split(part) == "test"), 0)
        test_directory = "/".join([path, *parts[:depth]])
        raise UserError(
            f"In {path}, only test images have masks, as in datasets for unsupervised anomaly "
            "detection, which is not supported. To train on the test images instead, set "
            f"--source={test_directory}, which gives classes; for segmentation, also set --masks "
            "to the directory of masks."
        )
