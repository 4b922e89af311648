"""python -m tools.make_tfrecords --source=SRC --output=DIR"""

from typing import Annotated, Literal, Unpack

from image_shards.options import ConvertOptions
from pipeline.utils.cli import run_command


def make_tfrecords(
    source: Annotated[str, "Directory, archive, table or array: a path, gs:// or kaggle://."],
    output: Annotated[str, "Directory or gs:// prefix for the dataset."],
    on_bad_image: Annotated[
        Literal["fail", "skip"],
        "fail lists all unreadable images and commits nothing; skip records them.",
    ] = "fail",
    runner: Annotated[str | None, "Apache Beam runner, for data too large for one machine."] = None,
    beam_option: Annotated[list[str] | None, "Beam pipeline option."] = None,
    **options: Unpack[ConvertOptions],
) -> str:
    """Converts images into shuffled TFRecord shards that TFDS opens, and describes the result."""
    from image_shards.convert import convert
    from image_shards.inspection.summary import describe_dataset, format_description
    from image_shards.loading import open_dataset

    directory = convert(
        source,
        output,
        on_bad_image=on_bad_image,
        runner=runner,
        beam_options=beam_option or (),
        **options,
    )
    return format_description(describe_dataset(open_dataset(directory)))


if __name__ == "__main__":
    run_command(make_tfrecords)
