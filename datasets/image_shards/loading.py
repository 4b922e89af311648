"""Opens any `--data` value as a Dataset, without importing TensorFlow."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Unpack

from image_shards import storage
from image_shards.dataset import Dataset, ImageSpec, RecordOptions, ResizeMode, Split
from image_shards.errors import UserError
from image_shards.formats.fingerprint import combine_fingerprints
from image_shards.formats.manifest import INFO_FILE, read_manifest
from image_shards.options import ConvertOptions, format_intensity_range, parse_options
from image_shards.readers.native import open_native_dataset
from image_shards.readers.tfds import open_tfds
from image_shards.resolve import resolve_uri
from image_shards.utils.paths import get_file_name, get_parent_directory, is_ignored_file
from image_shards.utils.text import format_truncated_list, sort_naturally
from image_shards.utils.validation import normalize_options

DEFAULT_FOLD_COUNT = 5
RECORD_FILE = re.compile(
    r"(?i)(\.(tfrec|tfrecords?|tfr|record)(-\d+-of-\d+)?|-\d+-of-\d+)(\.(gz|gzip|zlib|zz))?$"
)
_NATIVE_SHARD = re.compile(r"(train|validation|test)-[0-9a-f]{16}\.tfrecord-")


class _OpenedData(NamedTuple):
    directory: str
    dataset: Dataset
    fold_count: int | None  # None for native shards that were converted without folds.


def open_dataset(
    data: str | Sequence[str],
    *,
    image_size: str | int | None = None,
    resize: ResizeMode | None = None,
    fold: int | None = None,
    conversion: ConvertOptions | None = None,
    **options: Unpack[RecordOptions],
) -> Dataset:
    """Opens native shards, a TFDS dataset or external TFRecords, or converts a source to the cache.

    Args:
        data: A path or URI, or several whose datasets are merged.
        image_size: N or HxW, for a source or external TFRecords. Native shards keep their size.
        resize: The resize mode, for a source or external TFRecords.
        fold: The 0-based fold of the train split that becomes the validation split.
        conversion: Further options for a source. Image options also apply to external TFRecords.
        **options: Overrides for the schema of external TFRecords, and the number of folds.

    Raises:
        UserError: The data is missing or incomplete, has no such fold, or cannot be merged.
    """
    paths = [data] if isinstance(data, str) else data
    image_options = normalize_options({"image_size": image_size, "resize": resize})
    conversion = parse_options((conversion or {}) | image_options)
    entries = [_open_data(path, conversion, fold is not None, options) for path in paths]
    datasets = [entry.dataset if fold is None else _select_fold(entry, fold) for entry in entries]
    if len(datasets) == 1:
        return datasets[0]
    return _merge_datasets(datasets, [entry.directory for entry in entries])


def get_fold_count(data: str | Sequence[str], **options: Unpack[RecordOptions]) -> int:
    """Returns the number of folds, without converting a source.

    Raises:
        UserError: `data` has no train split or no folds, or its entries differ in fold count.
    """
    fold_counts = {
        _validate_fold_count(_open_data(path, {}, True, options))
        if is_tfrecord_data(path)
        else options.get("folds", DEFAULT_FOLD_COUNT)
        for path in ([data] if isinstance(data, str) else data)
    } - {0}
    if not fold_counts:
        raise UserError("--fold needs a train split, and --data has none.")
    if len(fold_counts) > 1:
        raise UserError(
            f"Every --data must have the same number of folds, but they have {sorted(fold_counts)}."
        )
    return fold_counts.pop()


def is_tfrecord_data(data: str) -> bool:
    """Whether `data` contains TFRecord files, as opposed to a source that needs conversion."""
    return any(RECORD_FILE.search(file.name) for file in _list_files(resolve_uri(data))[1])


def _open_data(
    data: str, conversion: ConvertOptions, needs_folds: bool, options: RecordOptions
) -> _OpenedData:
    path = resolve_uri(data)
    directory, files = _list_files(path)
    if not any(RECORD_FILE.search(file.name) for file in files):
        from image_shards.convert import convert

        if needs_folds:
            conversion = conversion | {"folds": options.get("folds", DEFAULT_FOLD_COUNT)}
        directory, files = _list_files(convert(path, **conversion))
    dataset = None
    if info_name := _find_tfds_info(directory, files):
        prefix = info_name.removesuffix(INFO_FILE)
        directory = storage.join(directory, prefix).rstrip("/")
        files = [f._replace(name=f.name[len(prefix) :]) for f in files if f.name.startswith(prefix)]
        file_sizes = {file.name: file.size for file in files}
        if manifest := read_manifest(directory):
            dataset = open_native_dataset(directory, manifest, file_sizes)
            return _OpenedData(directory, dataset, manifest["folds"])
        dataset = open_tfds(directory, file_sizes, conversion, options)
    if dataset is None:
        from image_shards.readers.external.records import open_external_tfrecords

        record_files = [file for file in files if RECORD_FILE.search(file.name)]
        if any(_NATIVE_SHARD.match(get_file_name(file.name)) for file in record_files):
            raise UserError(
                f"{path} is part of a conversion, without its {INFO_FILE}. Set --data to the "
                "dataset's directory. If the conversion was interrupted, run it again."
            )
        file_names = [file.name for file in files]
        dataset = open_external_tfrecords(directory, record_files, file_names, conversion, options)
    shard_count = len(dataset.splits["train"].shards) if "train" in dataset.splits else 0
    fold_count = options.get("folds", min(DEFAULT_FOLD_COUNT, shard_count))
    return _OpenedData(directory, dataset, fold_count)


def _list_files(path: str) -> tuple[str, list[storage.FileInfo]]:
    """Returns a directory and its files; for a file, its parent directory and only that file."""
    if storage.is_directory(path):
        return path, [file for file in storage.list_files(path) if not is_ignored_file(file.name)]
    if not storage.exists(path):
        raise UserError(f"{path} does not exist. Check the path.")
    return get_parent_directory(path) or ".", [storage.get_file_info(path)]


def _find_tfds_info(directory: str, files: list[storage.FileInfo]) -> str | None:
    """Returns the relative path of the dataset_info.json at any depth, of the newest version."""
    info_names = [file.name for file in files if get_file_name(file.name) == INFO_FILE]
    if INFO_FILE in info_names:
        return INFO_FILE
    if len({re.sub(r"\d+\.\d+\.\d+/", "", name) for name in info_names}) > 1:
        dataset_list = format_truncated_list(map(get_parent_directory, info_names))
        raise UserError(
            f"{directory} contains several datasets: {dataset_list}. Set --data to one."
        )
    return sort_naturally(info_names)[-1] if info_names else None


def _validate_fold_count(data: _OpenedData) -> int:
    """Returns the number of folds, or 0 if there is no train split."""
    if "train" not in data.dataset.splits:
        return 0
    if data.fold_count is None:
        raise UserError(
            f"{data.directory} has no folds. Convert it again with --folds={DEFAULT_FOLD_COUNT}."
        )
    shard_count = len(data.dataset.splits["train"].shards)
    if not 2 <= data.fold_count <= shard_count:
        raise UserError(
            f"A fold consists of whole files, so --folds must be at least 2 and at most the "
            f"{shard_count} train files of {data.directory}, not {data.fold_count}."
        )
    return data.fold_count


def _select_fold(data: _OpenedData, fold: int) -> Dataset:
    dataset, fold_count = data.dataset, _validate_fold_count(data)
    splits = {name: split for name, split in dataset.splits.items() if name != "validation"}
    if fold_count:
        if not 0 <= fold < fold_count:
            raise UserError(
                f"--fold is {fold}, but {data.directory} has folds 0 to {fold_count - 1}."
            )
        train = splits.pop("train")
        start, end = (len(train.shards) * index // fold_count for index in (fold, fold + 1))
        splits = {
            "train": replace(train, shards=train.shards[:start] + train.shards[end:]),
            "validation": replace(train, shards=train.shards[start:end], skipped_ids=()),
            **splits,
        }
    fingerprint = combine_fingerprints(dataset.fingerprint, fold, fold_count)
    return replace(dataset, splits=splits, fingerprint=fingerprint)


def _merge_datasets(datasets: list[Dataset], directories: list[str]) -> Dataset:
    if len({dataset.fingerprint for dataset in datasets}) < len(datasets):
        raise UserError(f"The same data is listed twice in {format_truncated_list(directories)}.")
    reference = next((dataset for dataset in datasets if dataset.classes), datasets[0])
    most_channels = max(datasets, key=lambda dataset: dataset.image.channels)
    spec = next(filter(_has_fixed_size, datasets), most_channels).image
    splits: dict[str, Split] = {}
    for dataset, directory in zip(datasets, directories, strict=True):
        if dataset.classes and (dataset.task, dataset.classes) != (
            reference.task,
            reference.classes,
        ):
            raise UserError(
                f"{directory} has the classes {format_truncated_list(dataset.classes, 12)} "
                f"({dataset.task}), but the other data has "
                f"{format_truncated_list(reference.classes, 12)} ({reference.task})."
            )
        check_image_spec(dataset, spec, directory)
        for name, split in dataset.splits.items():
            splits[name] = merge_splits(splits[name], split) if name in splits else split
    fingerprint = combine_fingerprints(*(dataset.fingerprint for dataset in datasets))
    return replace(
        reference,
        image=spec,
        splits=splits,
        fingerprint=fingerprint,
        source_size=None,
        may_have_groups=any(dataset.may_have_groups for dataset in datasets),
    )


def check_image_spec(dataset: Dataset, spec: ImageSpec, path: str) -> None:
    """Raises UserError if the dataset at `path` was resized to another spec than `spec`."""
    if _has_fixed_size(dataset) and dataset.image != spec:
        raise UserError(
            f"{path} is stored at {_format_spec(dataset.image)}, but the other data at "
            f"{_format_spec(spec)}. Convert both with the same --image_size, --resize and "
            "--intensity_range."
        )


def merge_splits(first: Split, second: Split) -> Split:
    """Returns a split with the shards of `first`, followed by those of `second`."""
    counts = first.train_duplicate_count, second.train_duplicate_count
    return Split(
        shards=first.shards + second.shards,
        is_labeled=first.is_labeled and second.is_labeled,
        skipped_ids=first.skipped_ids + second.skipped_ids,
        train_duplicate_count=None if None in counts else sum(filter(None, counts)),
        has_soft_labels=first.has_soft_labels or second.has_soft_labels,
    )


def _has_fixed_size(dataset: Dataset) -> bool:
    first_shard = next(shard for split in dataset.splits.values() for shard in split.shards)
    return first_shard.layout.image_encoding != "any_size"


def _format_spec(spec: ImageSpec) -> str:
    details: str = spec.resize
    if spec.intensity_range:
        details += f", intensities {format_intensity_range(spec.intensity_range)}"
    return f"{spec.width}x{spec.height}x{spec.channels} ({details})"
