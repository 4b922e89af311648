"""Normalizes, sorts and lists names."""

import re
import unicodedata
from collections.abc import Iterable

from image_shards.utils.paths import escape_invalid_bytes


def normalize_class_name(text: str) -> str:
    """Returns `text` in NFC with whitespace collapsed, since TFDS stores one name on each line."""
    return " ".join(unicodedata.normalize("NFC", escape_invalid_bytes(text)).split())


def sort_naturally(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct `names`, sorted with digits as numbers: `class2` before `class10`."""

    def get_sort_key(name: str) -> tuple[list[int | str], str]:
        parts = re.split(r"([0-9]{1,100})", name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return tuple(sorted(set(names), key=get_sort_key))


def format_truncated_list(names: Iterable[object], max_count: int = 5) -> str:
    """Returns the first `max_count` of `names`, comma-separated, and the number omitted."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix
