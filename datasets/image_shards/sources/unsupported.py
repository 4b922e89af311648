"""Names the formats that are recognized but not read, for error messages."""

import re
from collections import Counter

from image_shards.errors import UserError
from image_shards.formats.table import decode_text
from image_shards.sources.file_listing import FileListing
from image_shards.storage.byte_ranges import ByteRange, open_range
from image_shards.utils.paths import get_extension
from image_shards.utils.text import format_truncated_list

BOXES = "bounding boxes for object detection"
SUPPORTED_TARGETS = "Shardline trains on a class, labels, numbers or a mask for each image"
_LOAD_IN_PYTHON = "Load the data in Python, and pass the arrays or examples to shardline.convert"
_CONTAINERS = (
    (
        r"(^|/)(data_batch_\d|test_batch|cifar-100-python/(train|test))$",
        "CIFAR's Python pickles, which can run code when loaded",
        "Download the binary version, cifar-10-binary.tar.gz or cifar-100-binary.tar.gz",
    ),
    (r"\.tfrec(ords?)?\b|-\d{5}-of-\d{5}$", "TFRecord files", "Pass them as --data, unconverted"),
    (r"\.(7z|rar|zst|z\d\d|zip\.\d+)$", "archives other than zip and tar", "Extract them first"),
    (r"\.(h5|hdf5?|nc)$", "HDF5 or NetCDF files", _LOAD_IN_PYTHON),
    (r"\.mat$", "MATLAB files", _LOAD_IN_PYTHON),
    (
        r"\.(pkl|pickle|p|pt|pth|joblib)$",
        "pickles, which can run code when loaded",
        _LOAD_IN_PYTHON,
    ),
    (r"\.(mdb|lmdb|rec|db|sqlite3?|lance|zarr)$", "database or record files", _LOAD_IN_PYTHON),
    (r"\.(nii(\.gz)?|nrrd|mh[ad])$", "3-D volumes (NIfTI, NRRD or MetaImage)", "Export 2-D slices"),
    (r"\.(svs|ndpi|mrxs|czi|nd2|lif)$", "whole-slide or microscopy files", "Export 2-D tiles"),
    (r"\.(mp4|avi|mov|mkv|webm)$", "videos", "Extract their frames first"),
    (r"\.(cr[23]|nef|arw|dng|exr|fits?|svg|pdf|psd)$", "images in an unread format", "Export PNG"),
    (r"\.(gz|bz2|xz)$", "compressed files", "Decompress them first"),
)
_ANNOTATION_FORMATS = (
    (r"<bndbox>", f"Pascal VOC {BOXES}"),
    (r"\A\s*\d+( +[01](\.\d+)?(e-\d+)?){4,5}\s*(\n|\Z)", f"YOLO {BOXES}"),
    (r"\A\s*\d+( +[01](\.\d+)?(e-\d+)?){6}", "YOLO polygons or keypoints; export COCO JSON"),
    (r'"shape_type": *"(?!rectangle|point)|"segmentation": *(\[\s*\[|\{)', "polygons"),
    (r'"shape_type": *"rectangle"', f"LabelMe {BOXES}"),
    (r'"(bbox(es)?|box2d|coordinates)"|<box ', BOXES),
    (r'"(all_points_x|points|polygon)"|<polygon ', "shapes; export COCO or LabelMe JSON"),
)
_MAX_SAMPLE_BYTES = 2**25


def read_text_sample(file: ByteRange) -> str:
    """Returns the start of a file as text, or "" if it is binary."""
    with open_range(file) as stream:
        data = stream.read(1024)
        if b"\0" in data and not data.startswith((b"\xff\xfe", b"\xfe\xff")):
            return ""
        return decode_text(data + stream.read(_MAX_SAMPLE_BYTES))


def describe_format(name: str, text: str) -> str | None:
    """Returns a plural description of a container or annotation format, if it is recognized."""
    descriptions = [
        text_format for pattern, text_format in _ANNOTATION_FORMATS if re.search(pattern, text)
    ]
    descriptions += [kind for pattern, kind, _ in _CONTAINERS if re.search(pattern, name.lower())]
    return next(iter(descriptions), None)


def create_detection_error(name: str, description: str = BOXES, remedy: str = "") -> UserError:
    """Returns the error for the detection annotations in the file `name`."""
    return UserError(
        f"{name} contains {description}, which is not supported. {SUPPORTED_TARGETS}. "
        + (remedy or "Crop the objects into class directories, or export polygons as COCO JSON.")
    )


def create_no_images_error(listing: FileListing) -> UserError:
    """Returns the error for a source that no reader accepts, naming the format of its files."""
    files = listing.non_image_files
    if not files:
        return UserError(f"{listing.path} is empty. Set --source to the images.")
    for pattern, description, remedy in _CONTAINERS:
        if names := [name for name in files if re.search(pattern, name.lower())]:
            return UserError(
                f"{listing.path} contains {description}: {format_truncated_list(names, 3)}. These "
                f"are not read as a source. {remedy}."
            )
    sizes: Counter[str] = Counter()
    for name, file in files.items():
        sizes[name if not (extension := get_extension(name)) else f".{extension}"] += file.size
    return UserError(
        f"{listing.path} has no image file or known container, only "
        f"{format_truncated_list(files)}; most bytes are in {sizes.most_common(1)[0][0]}. Set "
        "--source to the images and --labels to any table. For another container format, pass its "
        "arrays or examples to shardline.convert."
    )
