"""Distinguishes masks from photographs by their pixels."""

import re
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from image_shards.errors import ImageDecodeError, UserError
from image_shards.imaging.decode import load_image
from image_shards.sources.base import Source
from image_shards.sources.file_listing import FileListing
from image_shards.storage.byte_ranges import ByteRange, read_range
from image_shards.utils.paths import (
    get_file_name,
    get_parent_directory,
    get_stem,
    group_paths,
)

_NUMBER = re.compile(r"\d+")
_MASK_WORD = re.compile(r"(?i)mask|label|anno|truth|(\b|_)(gt|seg)")
_SAMPLE_SIZE = 24
_MAX_MASK_VALUE_COUNT = 32
_MAX_INSPECTED_SIDE = 512


class _Profile(NamedTuple):
    size: tuple[int, int] = (0, 0)
    is_mask: bool = False
    is_photograph: bool = False  # A drawing or a digit on a flat background is neither.
    is_constant: bool = True


def are_photographs(files: Sequence[ByteRange]) -> bool:
    """Returns whether most of a sample of `files` have many values and few flat regions."""
    sample = _take_sample(files, 5)
    return sum(_compute_profile(file).is_photograph for file in sample) > len(sample) / 2


def are_edges_smoothed(files: Sequence[ByteRange], class_values: set[int]) -> bool:
    """Returns whether, in a sample of masks, gray levels outside `class_values` are only edges."""
    other_count = flat_count = pixel_count = 0
    for file in _take_sample(files, _SAMPLE_SIZE):
        if (pixels := _load_pixels(file)) is not None:
            gray = np.ascontiguousarray(pixels[..., 0] if pixels.ndim == 3 else pixels)
            is_other = ~np.isin(gray, list(class_values))
            is_flat = cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
            other_count += int(is_other.sum())
            flat_count += int((is_other & is_flat).sum())
            pixel_count += gray.size
    return other_count < pixel_count / 2 and flat_count <= other_count / 20


def reject_masks_among_images(listing: FileListing, source: Source | None = None) -> None:
    """Raises UserError if some images of `source`, or else of `listing`, are masks of others.

    Such a file has a mask's pixels, and the size and the stem of a photograph. The stem may have a
    suffix, or share only its numbers, as `mask_7` and `img_7` do.
    JPEG files are inspected only if their path says that they are masks.
    """
    jpeg_extensions = (".jpg", ".jpeg", ".JPG", ".JPEG")
    names = [n for n in listing.images if not n.endswith(jpeg_extensions) or _has_mask_word(n)]
    sample = _take_sample(names, _SAMPLE_SIZE)
    profiles = {name: _compute_profile(listing.images[name]) for name in sample}
    masks = [name for name, profile in profiles.items() if profile.is_mask]
    if len(masks) < len(sample) / 8 or all(profiles[name].is_constant for name in masks):
        return
    if source:
        included = {example.image for example in source.examples}
        masks = [name for name in masks if listing.images[name] in included]
    by_stem = group_paths(listing.images, get_stem)
    partners = {name: _find_photograph(name, profiles[name], by_stem, listing) for name in masks}
    if not any(partners.values()):
        partners = _find_numbered_photographs({name: profiles[name] for name in masks}, listing)
    pairs = [(mask, image) for mask, image in partners.items() if image]
    if len(pairs) <= len(masks) / 2:
        return
    mask, image = pairs[0]
    pattern = _create_mask_pattern(mask, image)
    raise UserError(
        f"In {listing.path}, {mask} appears to be the mask of {image}, and would be stored as an "
        f"image. For segmentation, set --masks={shlex.quote(pattern)}; to convert without the "
        f"masks, set --exclude={shlex.quote(pattern)}. If they are images, set "
        "--unused_files=ignore."
    )


def _has_mask_word(name: str) -> bool:
    """Uses no regex, since it runs on every JPEG file's name."""
    name = name.lower()
    return (
        "mask" in name
        or "label" in name
        or "_gt." in name
        or "_seg." in name
        or "/gt/" in f"/{name}"
    )


def _create_mask_pattern(mask: str, image: str) -> str:
    """Returns a pattern for --masks that matches files like `mask`, but not like `image`."""
    mask_name, image_stem = get_file_name(mask), get_stem(image)
    has_image_stem = mask_name.startswith(image_stem)
    if get_parent_directory(mask) != get_parent_directory(image) and (
        get_stem(mask) == image_stem or not has_image_stem
    ):
        parts = zip(mask.split("/"), image.split("/"), strict=False)
        return next(mask_part for mask_part, image_part in parts if mask_part != image_part)
    if has_image_stem:
        return "*" + mask_name.removeprefix(image_stem)
    return _NUMBER.sub("*", mask_name)


def _find_numbered_photographs(
    masks: dict[str, _Profile], listing: FileListing
) -> dict[str, str | None]:
    """Finds each mask's photograph by its numbers, in its directory unless its path says "mask"."""

    def get_numbers(name: str) -> tuple[str, ...]:
        return tuple(_NUMBER.findall(get_stem(name)))

    by_numbers = group_paths(listing.images, get_numbers)
    partners: dict[str, str | None] = dict.fromkeys(masks)
    for mask in filter(get_numbers, masks):
        directory = get_parent_directory(mask)
        candidates = [
            name
            for name in by_numbers[get_numbers(mask)]
            if name != mask and (get_parent_directory(name) == directory or _MASK_WORD.search(mask))
        ]
        for name in candidates[:3]:
            other = _compute_profile(listing.images[name])
            if other.is_photograph and other.size == masks[mask].size:
                partners[mask] = name
    return partners


def _find_photograph(
    mask: str, profile: _Profile, by_stem: dict[str, list[str]], listing: FileListing
) -> str | None:
    stem, directory = get_stem(mask), get_parent_directory(mask)
    stems = [stem, *reversed([stem[: match.start()] for match in re.finditer(r"[\W_]", stem)])]
    candidates = [name for key in stems for name in by_stem.get(key, ()) if name != mask]
    candidates.sort(key=lambda name: get_parent_directory(name) != directory)
    for name in candidates[:3]:
        other = _compute_profile(listing.images[name])
        is_sibling = get_parent_directory(name) == directory
        if other.size == profile.size and (
            other.is_photograph or (is_sibling and not other.is_mask)
        ):
            return name
    return None


def _take_sample(items: Sequence[Any], size: int) -> list[Any]:
    """A random sample, since a fixed stride could skip every mask of alternating files."""
    indices = np.random.default_rng(0).choice(len(items), min(size, len(items)), replace=False)
    return [items[index] for index in sorted(indices)]


def _load_pixels(file: ByteRange) -> NDArray[np.uint8] | None:
    try:
        return load_image(read_range(file)).pixels
    except (ImageDecodeError, OSError):  # Encoding reports the file later.
        return None


def _compute_profile(file: ByteRange) -> _Profile:
    if (pixels := _load_pixels(file)) is None or pixels.shape[1] < 2:
        return _Profile()
    height, width = pixels.shape[:2]
    rows = pixels[:: height // _MAX_INSPECTED_SIDE + 1].reshape(-1, width, pixels[0, 0].size)
    values = rows @ (256 ** np.arange(rows.shape[2]))
    flat_fraction = np.mean(values[:, 1:] == values[:, :-1])
    value_count = len(np.unique(values))
    is_binary = np.mean((rows < 16) | (rows > 239)) > 0.9
    has_few_values = value_count <= _MAX_MASK_VALUE_COUNT
    return _Profile(
        (height, width),
        is_mask=bool(flat_fraction > 0.6 and (has_few_values or is_binary)),
        is_photograph=bool(flat_fraction < 0.6 and not has_few_values and not is_binary),
        is_constant=value_count == 1,
    )
