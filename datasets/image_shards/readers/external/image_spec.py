"""Infers the image spec of external TFRecords, whose images are resized as they are loaded."""

import json
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice

from image_shards import storage
from image_shards.dataset import ImageSpec, IntensityRange, Shard, Split
from image_shards.formats.example_proto import parse_example
from image_shards.formats.tfrecord import read_records
from image_shards.imaging.intensity import choose_intensity_range
from image_shards.imaging.spec_inference import choose_image_spec, read_headers
from image_shards.options import ConvertOptions
from image_shards.sources.scanning import measure_file
from image_shards.utils.console import create_progress_bar

_SAMPLE_SIZE = 16  # Images from each split.


def infer_external_spec(
    splits: dict[str, Split], fingerprint: str, options: ConvertOptions, has_masks: bool = False
) -> ImageSpec:
    """Infers the spec from a sample. If that is gray or high-bit-depth, scans all images once."""
    headers = []
    for split in splits.values():
        with closing(_read_images(split.shards[0])) as images:
            headers += read_headers(islice(images, _SAMPLE_SIZE))
    spec = choose_image_spec(headers, options, has_masks)
    needs_range = "intensity_range" not in options and any(header.is_deep for header in headers)
    if spec.channels == 3 and not needs_range:
        return spec
    cache_path = storage.get_cache_directory() / "records" / f"{fingerprint}-images-{needs_range}"
    if cache_path.exists():
        has_color, intensity_range = json.loads(cache_path.read_bytes())
    else:
        shards = [shard for split in splits.values() for shard in split.shards]
        has_color, intensity_range = result = _scan_images(shards, needs_range)
        with suppress(OSError):
            storage.write_bytes(str(cache_path), json.dumps(result).encode())
    return replace(
        spec,
        channels=3 if has_color else 1,
        intensity_range=intensity_range or spec.intensity_range,
    )


def _read_images(shard: Shard) -> Generator[bytes, None, None]:
    with closing(read_records(shard.path)) as records:
        for record in records:
            yield parse_example(record)[shard.layout.image_key][0]


def _scan_images(shards: list[Shard], needs_range: bool) -> tuple[bool, IntensityRange | None]:
    """Returns whether any image is in color, and the intensity range if `needs_range`."""
    has_color, statistics = False, []
    with create_progress_bar(
        "Reading", sum(shard.example_count for shard in shards), delay=2
    ) as bar:
        for shard in shards:
            for data in _read_images(shard):
                has_color = has_color or not all(header.is_gray for header in read_headers([data]))
                if needs_range and (image_statistics := measure_file(data)):
                    statistics.append(image_statistics)
            bar.update(shard.example_count)
    return has_color, choose_intensity_range(statistics)
