"""Resolves the URI of a dataset to a path that `storage` can read."""

import os

from image_shards import storage
from image_shards.errors import UserError
from image_shards.kaggle.download import fetch_local_directory
from image_shards.kaggle.gcs_mirror import resolve_mirror_path
from image_shards.kaggle.uri import SCHEME, parse_uri
from image_shards.storage.gcs import KAGGLE_MIRROR_PREFIX


def resolve_uri(uri: str) -> str:
    """Returns a local or `gs://` path for `uri`.

    Args:
        uri: A `kaggle://` URI, which is mounted or downloaded; a path in a `gs://kds-...` mirror,
            which is replaced if it has expired; or any other path, in which `~` is expanded.

    Raises:
        UserError: A Kaggle dataset or its subpath is missing or inaccessible.
    """
    if uri.startswith(KAGGLE_MIRROR_PREFIX):
        return resolve_mirror_path(uri)
    if not uri.startswith(SCHEME):
        return os.path.expanduser(uri)  # Shells do not expand the ~ in --flag=~/directory.
    kaggle_uri = parse_uri(uri)
    root = fetch_local_directory(kaggle_uri)
    path = storage.join(root, kaggle_uri.subpath) if kaggle_uri.subpath else root
    if not storage.exists(path):
        raise UserError(f"{kaggle_uri} has no {kaggle_uri.subpath}. Its files are in {root}.")
    return path
