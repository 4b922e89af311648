"""Replaces class codes, such as 0 and 1, by the names in a file such as `classes.txt`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from image_shards.errors import UserError
from image_shards.formats.table import TABLE_EXTENSIONS, decode_text, read_columns
from image_shards.sources.base import Annotation, Source
from image_shards.sources.file_listing import FileListing, Files, is_documentation
from image_shards.sources.tables.join import is_submission
from image_shards.sources.task_inference import has_classes, has_masks
from image_shards.storage.byte_ranges import ByteRange, read_range
from image_shards.utils.console import logger
from image_shards.utils.paths import get_extension, get_file_name
from image_shards.utils.text import format_truncated_list, normalize_class_name

ClassNames = dict[str, str]  # By code.
_FILE_NAME = re.compile(r"(?i)class|label|categor|name|synset|legend|^data\.ya?ml$")
_EXTENSIONS = (*TABLE_EXTENSIONS, "txt", "names", "json", "yaml", "yml")
_LINE_FORMATS = (
    re.compile(r"""(?m)^[\s{]*(?P<code>[^\s:,]+)[ \t:,=]+['"]?(?P<name>.+?)['"]?[,}]?\s*$"""),
    re.compile(r"(?m)^\s*(?P<name>.+?)[ \t:,=]+(?P<code>\d+)\s*$"),
)
_MAX_FILE_BYTES = 2**23


def apply_class_names(source: Source, listing: FileListing, explicit_files: Files) -> None:
    """Names the classes of `source` from `explicit_files`, or from an unused file of `listing`.

    A file is detected only if the classes are integers. If the source has a sample submission,
    which expects the codes, a detected file's names are only logged.

    Raises:
        UserError: An explicit file does not give each class a distinct name.
    """
    if not explicit_files and not (source.classes and all(map(str.isdecimal, source.classes))):
        return
    files = explicit_files or {
        name: file
        for name, file in listing.non_image_files.items()
        if name not in source.used_files
        and is_class_name_file(name)
        and file.size < _MAX_FILE_BYTES
    }
    for name, file in files.items() if has_classes(source) else ():
        for names in _read_mappings(name, file, source):
            if has_masks(source):
                names = {"0": "background"} | names
            class_names = {names.get(code) for code in source.classes} - {None, ""}
            if len(class_names) < len(source.classes):
                continue
            # Each split's directory may have a copy.
            copies = (n for n in files if get_file_name(n) == get_file_name(name))
            source.used_files.update(n for n in copies if read_range(files[n]) == read_range(file))
            if not explicit_files and any(map(is_submission, listing.non_image_files)):
                pairs = format_truncated_list(f"{code} = {names[code]}" for code in source.classes)
                logger.info(
                    f"{name} names the classes ({pairs}). The sample submission needs the codes, "
                    f"so they are kept; --class_names={name} replaces them."
                )
            else:
                rename_classes(source, {code: names[code] for code in source.classes})
                source.layout += f", with class names from {name}"
            return
    if explicit_files:
        raise UserError(
            f"--class_names={format_truncated_list(explicit_files)} does not give a distinct name "
            f"to each of the classes {format_truncated_list(source.classes)}. Expected one line "
            "for each class: its code and its name."
        )


def is_class_name_file(name: str) -> bool:
    """Returns whether the file `name` is named like a list of classes."""
    has_keyword = get_extension(name) in _EXTENSIONS and _FILE_NAME.search(get_file_name(name))
    return bool(has_keyword) and not is_documentation(name)


def rename_classes(source: Source, names: ClassNames) -> None:
    """Makes the values of `names`, in order, the classes of `source`. It must have every code."""

    def rename_target(target: Annotation) -> Annotation:
        if isinstance(target, frozenset):
            return frozenset(names[code] for code in target)
        return names[target] if isinstance(target, str) else target

    source.examples = [e._replace(target=rename_target(e.target)) for e in source.examples]
    source.classes, source.label_column = tuple(names.values()), None


def _read_mappings(name: str, file: ByteRange, source: Source) -> Iterator[ClassNames]:
    """Yields each plausible reading of a file."""
    data = read_range(file)
    for pairs in _read_pairs(data, name, source):
        names = {
            str(code).strip().removesuffix(".0"): normalize_class_name(str(text))
            for code, text in pairs
        }
        is_identity = all(code == text for code, text in names.items())
        if len(names) == len(pairs) and (is_identity or not "".join(names.values()).isdecimal()):
            yield names


def _read_pairs(data: bytes, name: str, source: Source) -> Iterator[list[tuple[Any, Any]]]:
    if get_extension(name) in TABLE_EXTENSIONS:
        with suppress(UserError):
            columns = list(read_columns(data, name, set(source.classes).__contains__).values())
            for codes in columns:
                yield from (list(zip(codes, c, strict=True)) for c in columns if c is not codes)
            if len(columns) == 1:
                yield _enumerate_names(columns[0], source)
    elif get_extension(name) == "json":
        with suppress(json.JSONDecodeError):
            yield from _read_json_pairs(json.loads(decode_text(data)), source)
    else:
        text = decode_text(data)
        for pattern in _LINE_FORMATS:
            yield [match.group("code", "name") for match in pattern.finditer(text)]
        if get_extension(name) not in ("yaml", "yml"):
            yield _enumerate_names(list(filter(None, map(str.strip, text.splitlines()))), source)


def _read_json_pairs(content: Any, source: Source) -> Iterator[list[tuple[Any, Any]]]:
    if isinstance(content, list) and all(isinstance(item, str) for item in content):
        yield _enumerate_names(content, source)
    elif isinstance(content, list) and all(isinstance(item, dict) for item in content):
        yield [(item.get("id"), item.get("name", "")) for item in content]
    elif isinstance(content, dict):
        yield [(code, name) for code, name in content.items() if isinstance(name, str)]
        yield [(code, name) for name, code in content.items() if isinstance(code, int | str)]
        for value in content.values():
            yield from _read_json_pairs(value, source)


def _enumerate_names(names: list[str], source: Source) -> list[tuple[Any, Any]]:
    """Numbers a plain list from 0 or from 1, if the class codes leave only one possibility."""
    names = [name for name in names if name != "__ignore__"]  # LabelMe's name for void.
    codes = [int(code) for code in source.classes if code.isdecimal()] or [0]
    if max(codes) == len(names) and (min(codes) == 1 or has_masks(source)):
        return list(enumerate(names, 1))
    # A list for masks may omit the background, so it must match in length or start with it.
    starts_with_background = re.match(r"(?i)_*(background|bg)", "".join(names[:1]))
    is_complete = not has_masks(source) or max(codes) + 1 == len(names) or starts_with_background
    is_zero_based = min(codes) == 0 and is_complete
    return list(enumerate(names)) if is_zero_based else []
