"""Infers the split from the name of a file or directory."""

import re
from collections.abc import Iterable
from functools import lru_cache

from image_shards.utils.paths import get_file_name, get_parent_directory

SPLITS = ("train", "validation", "test")
_SPLIT_WORD_PATTERN = re.compile(
    r"(?:(?P<train>train(?:ing|val)?)|(?P<validation>val(?:id(?:ation|ate)?)?|dev|eval)"
    r"|(?P<test>test(?:ing)?|t10k))(?:set|data|images?|imgs?|labels?|masks?|annot|tfrec(?:ord)?s?)?\d*"
)


@lru_cache(4096)
def infer_split(path: str) -> str | None:
    """Returns the split of the last split word in `path`, as in `seg_train` or `val2017`."""
    for component in reversed(path.lower().split("/")):
        for word in reversed(re.split(r"[^a-z0-9]+", component)):
            if match := _SPLIT_WORD_PATTERN.fullmatch(word):
                return match.lastgroup
    return None


def is_split_word(name: str) -> bool:
    """Returns whether all of `name` names a split, as `Train_Images` does."""
    return _SPLIT_WORD_PATTERN.fullmatch(re.sub(r"[\W_]", "", name.lower())) is not None


def parse_split_name(directory: str) -> str | None:
    """Returns the split of a directory called `val`, and None for one called `my_test_run`."""
    name = get_file_name(directory.rstrip("/"))
    return infer_split(name) if is_split_word(name) else None


def has_class_directories(files: Iterable[str]) -> bool:
    """Returns whether `files` are in several directories whose names are not split names."""
    directory_names = set(map(get_file_name, set(map(get_parent_directory, files))))
    return sum(1 for name in directory_names if not infer_split(name)) > 1
