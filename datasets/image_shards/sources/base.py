"""The representation that every source reader returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

from image_shards.dataset import TaskName
from image_shards.formats.targets import TargetCodec, create_target_codec
from image_shards.imaging.masks import MaskCoding
from image_shards.imaging.rle import RunLengths
from image_shards.storage.byte_ranges import ByteRange

# A class name, a set of class names, one float for each of `Source.classes`, a mask file, run
# lengths, or None if the example is unlabeled.
Annotation = str | frozenset[str] | tuple[float, ...] | ByteRange | RunLengths | None
Findings = dict[str, list[str]]  # Audit heading to the ids or file names that it concerns.

# Audit headings. formats/fingerprint.py hashes all but the first, so their text is a stored format.
NON_IMAGE_FILES = "files that are not images"
FILES_WITHOUT_ROW = "files with no row"
FILES_WITH_EMPTY_MASK = "files with no row, taken as all background"
ROWS_WITHOUT_FILE = "rows with no file"
ROWS_WITHOUT_LABEL = "rows with no label"
MERGED_SPELLINGS = "spellings taken as one class"
IMAGES_WITHOUT_SPLIT = "images in no split's list"
IMAGES_WITHOUT_CLASS = "images outside the class folders"
IMAGES_WITHOUT_MASK = "images with no mask"
MASKS_WITHOUT_IMAGE = "masks with no image"
UNLISTED_MASK_COLORS = "mask colours not in the table, taken as void"
EXCLUDED_PREDICTION_IMAGES = (
    "images left out beside test; to predict them, give their folder as --data"
)


class Example(NamedTuple):
    """One image and its annotation."""

    id: str
    split: str
    image: ByteRange
    target: Annotation
    group: str = ""  # Examples with the same non-empty group stay in one split.


@dataclass
class Source:
    """The examples of a source, and how they were derived."""

    layout: str  # A description for the log.
    examples: list[Example]
    task: TaskName = "single_label"
    classes: tuple[str, ...] = ()  # For regression, the names of the target columns.
    has_soft_labels: bool = False  # Each target is a tuple of class probabilities.
    has_table: bool = False  # Whether the column options apply.
    has_listed_splits: bool = False  # Whether the reader has applied the split lists.
    label_tables: tuple[str, ...] = ()  # The tables that provided labels or masks.
    label_column: str | None = None  # The single column or array that provided the classes.
    mask_coding: MaskCoding | None = None
    findings: Findings = field(default_factory=dict)
    used_files: set[str] = field(default_factory=set)  # The non-image files that were read.

    def create_codec(self) -> TargetCodec:
        """Returns the codec that stores this source's targets."""
        return create_target_codec(self.task, self.classes, self.has_soft_labels)
