"""Public segmentation datasets whose files do not state what their mask values mean.

Other datasets copy their directory layouts, so each is identified by its own file names or values.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple


class KnownDataset(NamedTuple):
    """The mask conventions of one public dataset."""

    name: str
    option_value: str  # Selects it in --class_names.
    mask_path: re.Pattern[str]  # Matches its layout.
    # Given the mask paths and their gray levels, whether they are from this dataset.
    has_evidence: Callable[[Collection[str], set[int]], bool]
    classes: dict[int, str]  # By mask value.
    void_values: frozenset[int]
    auxiliary_files: re.Pattern[str]  # Its annotations for other tasks.
    has_test_masks: bool = True


def _map_classes(values: range | tuple[int, ...], names: str) -> dict[int, str]:
    return dict(zip(values, names.split(","), strict=True))


def _match_most(pattern: str, paths: Collection[str]) -> bool:
    return sum(map(bool, map(re.compile(pattern).search, paths))) > len(paths) / 2


_CITYSCAPES_CLASSES = (
    "road,sidewalk,building,wall,fence,pole,traffic light,traffic sign,vegetation,terrain,sky,"
    "person,rider,car,truck,bus,train,motorcycle,bicycle"
)
_VOC_CLASSES = (
    "background,aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,"
    "motorbike,person,pottedplant,sheep,sofa,train,tvmonitor"
)
_CAMVID_CLASSES = "sky,building,pole,road,pavement,tree,sign symbol,fence,car,pedestrian,bicyclist"
# The last word of each of the 37 breeds.
_PET_FILE = (
    r"(?i)(^|[/_])(abyssinian|bengal|birman|bombay|shorthair|mau|coon|persian|ragdoll|blue|siamese"
    r"|sphynx|bulldog|terrier|hound|beagle|boxer|chihuahua|spaniel|setter|shorthaired|pyrenees"
    r"|havanese|chin|keeshond|leonberger|pinscher|newfoundland|pomeranian|pug|bernard|samoyed|inu)"
    r"_\d+\.png$"
)

KNOWN_DATASETS = (
    KnownDataset(
        "Cityscapes",
        "cityscapes",
        re.compile(r"_gt(Fine|Coarse)_labelIds\.png$"),
        # Road is 7, and vegetation, sky and vehicles are above 20.
        lambda _, values: 7 in values and any(20 < value < 34 for value in values),
        _map_classes((7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33), _CITYSCAPES_CLASSES),
        frozenset((*range(34), 255)),
        re.compile(r"_polygons\.json$"),
        has_test_masks=False,
    ),
    KnownDataset(
        "Pascal VOC",
        "pascal_voc",
        re.compile(r"SegmentationClass/[\d_]+\.png$"),
        # VOC2007's file names are plain numbers.
        lambda paths, values: (
            _match_most(r"(^|/)20(0[7-9]|1[0-2])_\d{6}\.png$", paths)
            or (values == {*range(21), 255} and _match_most(r"(^|/)00\d{4}\.png$", paths))
        ),
        _map_classes(range(21), _VOC_CLASSES),
        frozenset((255,)),
        re.compile(r"(^|/)(Annotations|ImageSets)/"),
    ),
    KnownDataset(
        "Oxford-IIIT Pet",
        "oxford_pet",
        re.compile(r"(^|/)trimaps/[^/]+\.png$"),
        lambda paths, _: _match_most(_PET_FILE, paths),
        _map_classes((1, 2, 3), "pet,background,border"),
        frozenset(),
        re.compile(r"(^|/)(xmls/|list\.txt$)|\.mat$"),
    ),
    KnownDataset(
        "CamVid",
        "camvid",
        re.compile(r"annot/[^/]+\.png$"),
        lambda paths, _: _match_most(r"(^|/)(0001TP|0006R0|0016E5|Seq05VD)_", paths),
        _map_classes(range(11), _CAMVID_CLASSES),
        frozenset((11,)),
        re.compile(r"(^|/)(train|val|test)\.txt$"),
    ),
)


def get_requested_dataset(option_value: str | None) -> KnownDataset | None:
    """Returns the dataset that the value of --class_names selects, if any."""
    return next((d for d in KNOWN_DATASETS if d.option_value == option_value), None)


def identify_dataset(
    root: str, mask_names: Collection[str], values: set[int]
) -> KnownDataset | None:
    """Returns the dataset that the masks `mask_names` below `root`, with `values`, are from."""
    first_path = f"{root}/{next(iter(mask_names), '')}"
    for dataset in KNOWN_DATASETS:
        is_possible = values <= {*dataset.classes, *dataset.void_values}
        if (
            is_possible
            and dataset.mask_path.search(first_path)
            and dataset.has_evidence(mask_names, values)
        ):
            return dataset
    return None
