"""The checks of the output directory and of the shards' results that precede a commit."""

from itertools import chain

from image_shards import storage
from image_shards.conversion.shard_encoder import ShardResult
from image_shards.conversion.shard_plan import ConversionPlan
from image_shards.conversion.transaction import DatasetTransaction, list_published_files
from image_shards.errors import UserError
from image_shards.formats.manifest import INFO_FILE, find_invalid_shards, read_manifest
from image_shards.utils.text import format_truncated_list


def check_output_directory(directory: str) -> None:
    """Raises the transaction's errors before encoding, which precedes the real transaction."""
    transaction = DatasetTransaction(directory, fingerprint="")
    if storage.is_directory(directory) and not list_published_files(directory):
        with transaction:
            pass


def check_results(
    plan: ConversionPlan,
    results: dict[str, ShardResult],
    ids: list[str],
    on_bad_image: str,
    allows_stacks: bool,
) -> list[int]:
    """Returns the indices of the bad examples, whose ids are in `ids`.

    Raises:
        UserError: A split is empty, or a bad image or a TIFF stack is not allowed.
    """
    reasons = {
        int(shard.indices[position]): reason
        for shard in plan.shards
        for position, reason in results[shard.name].errors.items()
    }
    filled_splits = {s.split_name for s in plan.shards if results[s.name].example_count}
    empty_splits = [name for name in plan.split_indices if name not in filled_splits]
    if empty_splits or (reasons and on_bad_image == "fail"):
        bad_images = [(ids[index], reason) for index, reason in reasons.items()]
        raise _create_bad_images_error(bad_images, empty_splits)
    stack_ids = sorted(chain.from_iterable(result.stack_ids for result in results.values()))
    if stack_ids and not allows_stacks:
        raise UserError(
            f"These TIFF files have several pages: {format_truncated_list(stack_ids)}. An "
            "example stores one page. Save each file as one gray or RGB page, or convert with "
            "--pages=first, which reuses the finished shards."
        )
    return list(reasons)


def is_committed(directory: str, fingerprint: str, on_bad_image: str) -> bool:
    """Whether `directory` has all shards of `fingerprint`. Also enforces `on_bad_image`."""
    if not storage.exists(storage.join(directory, INFO_FILE)):
        return False
    manifest = read_manifest(directory)
    if not manifest or manifest["fingerprint"] != fingerprint:
        return False
    bad_images = [
        item for split in manifest["splits"].values() for item in split["skipped"].items()
    ]
    if bad_images and on_bad_image == "fail":
        raise _create_bad_images_error(bad_images, [])
    file_sizes = {file.name: file.size for file in storage.list_files(directory)}
    return not find_invalid_shards(manifest, file_sizes)


def _create_bad_images_error(
    bad_images: list[tuple[str, str]], empty_splits: list[str]
) -> UserError:
    lines = "".join(f"\n  {example_id}: {reason}" for example_id, reason in sorted(bad_images))
    remedy = "Fix or remove them, or set --on_bad_image=skip, which reuses the finished shards."
    if empty_splits:
        remedy = f"Without them, {' and '.join(empty_splits)} would be empty. Fix or replace them."
    subject = f"{len(bad_images):,} images are" if len(bad_images) > 1 else "1 image is"
    return UserError(f"{subject} bad, so the dataset was not committed:{lines}\n{remedy}")
