"""Requests a Kaggle dataset's Cloud Storage mirror, or uploads converted shards to Kaggle."""

from typing import Annotated

from image_shards import storage
from image_shards.conversion.transaction import list_published_files
from image_shards.errors import UserError
from image_shards.kaggle.gcs_mirror import request_mirror
from image_shards.kaggle.uri import SCHEME, parse_uri
from image_shards.utils.console import logger
from pipeline.utils.cli import run_command


def kaggle_bridge(
    dataset: Annotated[str | None, "OWNER/SLUG, or OWNER/SLUG/versions/N."] = None,
    competition: Annotated[str | None, "The competition's name, as in its URL."] = None,
    publish: Annotated[str | None, "A converted dataset to upload as --dataset, privately."] = None,
) -> str:
    """Prints the gs:// path of a Kaggle dataset, or publishes converted shards as one.

    Outside a Kaggle notebook, the path comes from a private script that is run in your account.
    """
    if bool(dataset) == bool(competition):
        raise UserError("Set exactly one of --dataset=OWNER/SLUG and --competition=NAME.")
    uri = parse_uri(dataset or f"{SCHEME}competitions/{competition}")
    if uri.subpath:
        raise UserError(f"Name the whole of {uri}, without the subpath {uri.subpath!r}.")
    if not publish:
        return request_mirror(uri)
    if storage.is_remote(publish) or not (file_names := list_published_files(publish)):
        raise UserError(
            f"--publish={publish} is not a local directory with a complete dataset from "
            "tools.make_tfrecords."
        )
    from image_shards.kaggle.upload import upload_dataset

    upload_dataset(publish, file_names, uri)
    logger.info("Published privately. Kaggle takes a few minutes to process the files.")
    return str(uri)


if __name__ == "__main__":
    run_command(kaggle_bridge)
