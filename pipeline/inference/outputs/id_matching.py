"""Finds the image that each id of a sample submission names."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from image_shards.errors import UserError
from image_shards.utils.paths import casefold_name, get_file_name, get_stem, remove_image_extension
from image_shards.utils.text import format_truncated_list

# From the most exact way of naming an image to the least.
ID_NORMALIZERS: tuple[Callable[[str], str], ...] = (
    str,
    remove_image_extension,
    get_file_name,
    get_stem,
    lambda name: casefold_name(get_stem(name)),
)


def match_ids(row_ids: Sequence[str], image_ids: Sequence[str], description: str) -> list[int]:
    """Returns, for each of `row_ids`, the index of the one of `image_ids` that it names.

    Raises:
        UserError: An id names no image, or several. `description` names the source of the ids.
    """
    matches: dict[str, int] = {}
    unmatched, claimed = list(dict.fromkeys(row_ids)), set()
    for normalize in ID_NORMALIZERS:
        table = defaultdict(list)
        for index, image_id in enumerate(image_ids):
            table[normalize(image_id)].append(index)
        for row_id in unmatched:
            # An image matches one id: `b/1.png` must not get the prediction of `a/1.png`.
            indices = [index for index in table[normalize(row_id)] if index not in claimed]
            if len(indices) > 1:
                candidates = format_truncated_list(image_ids[index] for index in indices)
                raise UserError(f"{row_id!r} in {description} could be any of: {candidates}.")
            if indices:
                matches[row_id] = indices[0]
                claimed.add(indices[0])
        if not (unmatched := [row_id for row_id in unmatched if row_id not in matches]):
            return [matches[row_id] for row_id in row_ids]
    raise UserError(
        f"{len(unmatched):,} ids in {description} have no image in --data: "
        f"{format_truncated_list(unmatched)}. The images' ids look like: "
        f"{format_truncated_list(image_ids, 3)}. Check --data and --split."
    )
