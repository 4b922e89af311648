"""Stores a frozen backbone's features on disk, keyed by the content of weights and images."""

import hashlib
import sqlite3
from collections.abc import Iterable
from contextlib import closing

import numpy as np

from image_shards import storage
from image_shards.utils.console import logger

LOCK_TIMEOUT_SECONDS = 60


class FeatureCache:
    """One SQLite file for each extractor, shared by runs, folds and processes.

    If the file cannot be used, the cache warns once and then misses on every lookup.

    Args:
        identity: Every array and text that determines the features, besides the image.
    """

    def __init__(self, identity: Iterable[bytes]) -> None:
        digest = hashlib.sha256()
        for part in identity:
            digest.update(part)
        self._path = (
            storage.get_cache_directory() / "features" / f"{digest.hexdigest()[:32]}.sqlite"
        )
        self._is_usable = True

    def read_features(self, images: np.ndarray) -> np.ndarray | None:
        """Returns float32 `(len(images), width)`, or None unless every image has an entry."""
        keys = [(_compute_key(image),) for image in images]
        rows = self._execute("SELECT vector FROM features WHERE image = ?", keys)
        if not rows or len(rows) < len(images):
            return None
        return np.stack([np.frombuffer(vector, np.float32) for (vector,) in rows])

    def write_features(self, images: np.ndarray, features: np.ndarray) -> None:
        """Stores a float32 row of `features` for each uint8 image."""
        rows = [(_compute_key(x), row.tobytes()) for x, row in zip(images, features, strict=True)]
        self._execute("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)

    def _execute(self, statement: str, rows: Iterable[tuple[bytes, ...]]) -> list[tuple[bytes]]:
        if not self._is_usable:
            return []
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with (
                closing(sqlite3.connect(self._path, timeout=LOCK_TIMEOUT_SECONDS)) as database,
                database,
            ):
                database.execute("CREATE TABLE IF NOT EXISTS features (image PRIMARY KEY, vector)")
                return [result for row in rows for result in database.execute(statement, row)]
        except (OSError, sqlite3.Error) as error:
            self._is_usable = False
            logger.warning(
                f"Features are not cached, as {self._path} cannot be used ({error}). Delete it, or "
                "set SHARDLINE_CACHE to a writable directory."
            )
            return []


def _compute_key(image: np.ndarray) -> bytes:
    return hashlib.sha256(image.tobytes()).digest()[:16]
