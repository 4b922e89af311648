"""Reads NumPy's `.npz` archives and sets of `.npy` files."""

import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from image_shards.errors import UserError
from image_shards.options import ConvertOptions
from image_shards.sources.archives import check_expansion, translate_corruption_error
from image_shards.sources.base import Source
from image_shards.sources.containers.arrays import (
    append_examples,
    append_labeled_examples,
    choose_white_level,
    finalize_classes,
    infer_image_shape,
    read_array_batches,
    spool_pixels,
)
from image_shards.sources.file_listing import FileListing, Workspace
from image_shards.sources.masks.encoding import encode_mask
from image_shards.sources.split_lists import is_held_out_index
from image_shards.sources.task_inference import (
    allows_masks,
    requests_multi_label,
    requests_regression,
)
from image_shards.storage.byte_ranges import ByteRange, open_range
from image_shards.utils.paths import get_extension, get_file_name
from image_shards.utils.split_names import infer_split, is_split_word
from image_shards.utils.text import format_truncated_list, normalize_class_name

ArrayOpeners = dict[str, Callable[[], IO[bytes]]]  # Each opens one array's `.npy` content.
ARRAY_SPLIT_REMEDY = "If it defines splits, save arrays such as x_train, y_train, x_test, y_test. "
_IMAGE_WORDS = {"x", "image", "images", "data", "img", "imgs", "features"}
_MASK_WORDS = {"mask", "masks"}
_TARGET_WORDS = {"y", "label", "labels", "target", "targets", *_MASK_WORDS}
_METADATA_WORDS = {"names", "id", "ids", "paths", "mean", "std", "shape"}
_CLASS_NAME_KEYS = ("classes", "class_names", "label_names")


def read_numpy_files(
    listing: FileListing, options: ConvertOptions, workspace: Workspace
) -> Source | None:
    """Reads the `.npz` files of `listing` or, if it has none, its `.npy` files.

    Returns:
        The source, whose masks, if any, have no classes yet; None if there are no such files.

    Raises:
        UserError: The arrays' names, shapes or dtypes are not those of images and targets.
    """
    files, source = listing.non_image_files, Source("NumPy arrays", [])
    for name in (name for name in files if get_extension(name) == "npz"):
        with (
            translate_corruption_error(name),
            open_range(files[name]) as stream,
            zipfile.ZipFile(stream) as archive,
        ):
            check_expansion(name, files[name].size, sum(m.file_size for m in archive.filelist))
            members: ArrayOpeners = {
                member.removesuffix(".npy"): partial(archive.open, member)
                for member in archive.namelist()
            }
            _read_arrays(members, name, f"{name}/", source, options, workspace)
        source.used_files.add(name)
    arrays: ArrayOpeners = {
        name: partial(open_range, file) for name, file in files.items() if name.endswith(".npy")
    }
    # Next to image files, arrays with other names are annotations.
    has_image_array = any(_IMAGE_WORDS & _split_words(name) for name in arrays)
    if arrays and not source.used_files and (has_image_array or not listing.images):
        with translate_corruption_error(format_truncated_list(arrays)):
            source.used_files = _read_arrays(arrays, listing.path, "", source, options, workspace)
    finalize_classes(source)
    return source if source.used_files else None


def _read_arrays(
    arrays: ArrayOpeners,
    name: str,
    id_prefix: str,
    source: Source,
    options: ConvertOptions,
    workspace: Workspace,
) -> set[str]:
    """Appends the examples to `source`, and returns the keys of the arrays that were read."""
    image_keys, target_keys = _assign_roles(list(arrays), name, options)
    is_checked = id_prefix and "unused_files" not in options  # `.npy` files are checked later.
    index_key = next(filter(is_held_out_index, arrays), None)
    if is_checked and index_key and set(image_keys) <= {None, "train"}:
        raise UserError(
            f"{name} has the unused array {index_key}. {ARRAY_SPLIT_REMEDY}To ignore it, set "
            "--unused_files=ignore."
        )
    names_key = next((key for key in arrays if _get_array_name(key) in _CLASS_NAME_KEYS), None)
    names = _load_array(arrays, names_key).tolist() if names_key else []
    class_names = [normalize_class_name(str(class_name)) for class_name in names]
    keeps_depth = options.get("intensity_range") != "full"
    for split, key in image_keys.items():
        name_in_ids = id_prefix + _separate_words(key)
        read_batches = partial(_read_batches, arrays, key)
        batches, white_level = _scale_batches(read_batches, f"{key} in {name}", keeps_depth)
        images: list[ByteRange] = []
        shape = None
        for batch in batches:
            shape = shape or infer_image_shape(batch)
            images += spool_pixels(batch.reshape(-1, *shape), name, workspace, white_level)
        if not (target_key := target_keys.get(split)):
            append_examples(source, name_in_ids, images, None)
        elif _get_rank(arrays, target_key) > 2:
            masks = (mask for batch in _read_batches(arrays, target_key) for mask in batch)
            targets = [workspace.spool(encode_mask(mask, target_key)) for mask in masks]
            source.task = "segmentation"
            append_examples(source, name_in_ids, images, targets)
        else:
            if not class_names:
                source.label_column = _get_array_name(target_key)
            labels = _load_array(arrays, target_key)
            _append_labels(source, name_in_ids, images, labels, class_names, options)
    used_targets = (target_keys.get(split) for split in image_keys)
    return set(filter(None, (*image_keys.values(), *used_targets, names_key)))


def _get_array_name(key: str) -> str:
    return get_file_name(key).removesuffix(".npy")


def _separate_words(key: str) -> str:
    """Inserts an underscore into names such as `trainX` and `Xtrain`."""
    key = re.sub(r"(?i)(?<![a-z])([xy])(?=train|test|val)", r"\1_", key)
    return re.sub(r"(?i)(train|test|valid|val)([xy])(?![a-z])", r"\1_\2", key)


def _split_words(key: str) -> set[str]:
    return set(re.split(r"[\W_]+", _get_array_name(_separate_words(key)).lower()))


def _assign_roles(
    keys: list[str], name: str, options: ConvertOptions
) -> tuple[dict[str | None, str], dict[str | None, str]]:
    """Returns the key of the images, and that of the targets, of each split."""
    roles: tuple[dict[str | None, str], dict[str | None, str]] = {}, {}
    has_image_word = any(_IMAGE_WORDS & _split_words(key) for key in keys)
    mask_keys = [key for key in keys if _MASK_WORDS & _split_words(key)]
    label_keys = [k for k in keys if k not in mask_keys and _TARGET_WORDS & _split_words(k)]
    skipped_keys = []
    if mask_keys and label_keys and "task" in options:
        skipped_keys = label_keys if allows_masks(options) else mask_keys
    for key in keys:
        words = _split_words(key)
        is_split_array = not has_image_word and is_split_word(_get_array_name(key))  # `train.npy`.
        has_role = is_split_array or words & (_IMAGE_WORDS | _TARGET_WORDS)
        if words & _METADATA_WORDS or key in skipped_keys or not has_role:
            continue
        role_keys = roles[bool(words & _TARGET_WORDS)]
        if (other_key := role_keys.setdefault(infer_split(_separate_words(key)), key)) != key:
            raise UserError(
                f"In {name}, the arrays {other_key} and {key} have the same role and split. To "
                "choose between labels and masks, set --task. With one image in each array, pass "
                "an iterable of (array, label) pairs to shardline.convert."
            )
    if not roles[0]:
        raise UserError(
            f"{name} contains the NumPy arrays {format_truncated_list(keys)}. Name them images and "
            "labels, or x_train, y_train, x_test and y_test. With one image in each array, pass "
            "an iterable of (array, label) pairs to shardline.convert."
        )
    return roles


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    is_version_1 = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(stream)


def _get_rank(arrays: ArrayOpeners, key: str) -> int:
    with arrays[key]() as stream:
        return len(_read_header(stream)[0])


def _load_array(arrays: ArrayOpeners, key: str) -> NDArray[Any]:
    with arrays[key]() as stream:
        if _read_header(stream)[2].hasobject:
            raise UserError(
                f"The array {key} contains pickled Python objects, which are not loaded. Save it "
                "with a numeric or string dtype, such as array.astype(str)."
            )
        stream.seek(0)
        array: NDArray[Any] = np.lib.format.read_array(stream)
        return array


def _read_batches(arrays: ArrayOpeners, key: str) -> Iterator[NDArray[Any]]:
    with arrays[key]() as stream:
        shape, is_column_major, dtype = _read_header(stream)
        if dtype.kind not in "buif" or len(shape) < 2:
            raise UserError(f"The array {key} ({dtype}, shape {shape}) does not contain pixels.")
        if is_column_major:
            yield np.frombuffer(stream.read(), dtype).reshape(shape, order="F")
        else:
            yield from read_array_batches(stream, shape, dtype)


def _scale_batches(
    read_batches: Callable[[], Iterator[NDArray[Any]]], name: str, keeps_depth: bool
) -> tuple[Iterator[NDArray[Any]], int]:
    """Returns the batches and their white level: 1, 255 or 65,535, by the array's maximum.

    With `keeps_depth`, scaling is left to the dataset's intensity range.
    """
    first_batch = next(read_batches(), None)
    if first_batch is None or first_batch.dtype == np.uint8:
        return read_batches(), 255
    is_float = first_batch.dtype.kind in "fb"
    choices = (1, 255) if is_float else (255, 65535)
    try:
        white_level = choose_white_level(read_batches(), name, choices)
    except UserError:
        if not keeps_depth:
            raise
        return read_batches(), choices[-1]
    # Arrays of NumPy's default integer type often contain 8-bit pixels.
    if keeps_depth and (is_float or first_batch.itemsize == 2 or white_level > 255):
        return read_batches(), white_level
    return (np.rint(batch * (255 / white_level)).astype(np.uint8) for batch in read_batches()), 255


def _append_labels(
    source: Source,
    name: str,
    images: list[ByteRange],
    labels: NDArray[Any],
    class_names: list[str],
    options: ConvertOptions,
) -> None:
    """`labels` has shape (N,) or (N, K): classes, one-hot or multi-hot rows, or numeric targets."""
    matrix = labels.reshape(len(labels), -1)
    width = matrix.shape[1]
    column_names = class_names if len(class_names) == width else list(map(str, range(width)))
    is_binary = width > 1 and bool(np.isin(matrix, (0, 1)).all())
    if requests_regression(options) and labels.dtype.kind in "buif":
        source.task, source.classes = "regression", ("target",) if width == 1 else (*column_names,)
        rows = zip(matrix.astype(float).tolist(), np.isfinite(matrix).all(1), strict=True)
        append_examples(source, name, images, [tuple(r) if finite else None for r, finite in rows])
    elif is_binary and ((matrix.sum(1) != 1).any() or requests_multi_label(options)):
        source.task, source.classes = "multi_label", tuple(column_names)
        sets = [frozenset(column_names[index] for index in np.flatnonzero(row)) for row in matrix]
        append_examples(source, name, images, sets)
    elif is_binary:
        append_labeled_examples(source, name, images, matrix.argmax(1).tolist(), class_names)
    elif width > 1 or (labels.dtype.kind == "f" and (labels % 1 != 0).any()):
        raise UserError(
            f"The labels of {name} ({labels.dtype}, shape {labels.shape}) are not classes. For "
            "numeric targets, set --task=regression."
        )
    else:
        values = matrix[:, 0].astype(str if labels.dtype.kind in "SU" else int).tolist()
        append_labeled_examples(source, name, images, values, class_names)
