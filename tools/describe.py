"""python -m tools.describe --data=DATA"""

from typing import Annotated, Any, Unpack

from image_shards.dataset import RecordOptions
from pipeline.utils.cli import run_command


def describe(
    data: Annotated[list[str] | str, "Shards, a TFDS dataset, TFRecords or a source."],
    json: Annotated[bool, "Print JSON, which lists every finding of the audit."] = False,
    verify: Annotated[bool, "Verify every record's checksum and every shard's count."] = False,
    preview: Annotated[str | None, "Write a grid of images to this PNG file."] = None,
    **options: Unpack[RecordOptions],
) -> str | dict[str, Any]:
    """Shows a dataset's classes, splits, shards and audit."""
    from image_shards.inspection.preview import write_preview
    from image_shards.inspection.summary import describe_dataset, format_description
    from image_shards.inspection.verify import verify_dataset
    from image_shards.loading import open_dataset

    dataset = open_dataset(data, **options)
    description = describe_dataset(dataset)
    if verify:
        description["verified"] = verify_dataset(dataset)
    if preview:
        write_preview(dataset, preview)
    return description if json else format_description(description)


if __name__ == "__main__":
    run_command(describe)
