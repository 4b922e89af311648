"""Times the phases of a run, and suggests a remedy if it was input-bound."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from image_shards import storage
from image_shards.dataset import Dataset, ImageSpec

PHASES = ("loading", "compiling", "waiting_for_input", "computing", "scoring", "saving")
INPUT_BOUND_FRACTION = 0.1


class PhaseTimer:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def measure_phase(self, phase: str) -> Iterator[None]:
        start_time = time.monotonic()
        try:
            yield
        finally:
            self.seconds[phase] += time.monotonic() - start_time

    def describe(self, dataset: Dataset, image: ImageSpec, may_be_input_bound: bool = True) -> str:
        phases = (
            f"{phase.replace('_', ' ')} {seconds:.1f} s" for phase, seconds in self.seconds.items()
        )
        summary = f"Time: {', '.join(phases)}."
        wait_seconds = self.seconds["waiting_for_input"]
        if not may_be_input_bound or wait_seconds <= max(
            1, INPUT_BOUND_FRACTION * (wait_seconds + self.seconds["computing"])
        ):
            return summary
        return f"{summary}\nThe devices were starved of input. {_suggest_remedy(dataset, image)}"


def _suggest_remedy(dataset: Dataset, image: ImageSpec) -> str:
    shards = dataset.splits["train"].shards
    encodings = {shard.layout.image_encoding for shard in shards}
    remedies = {
        f"Images are resized as they are read: convert them with --image_size={image.height}.": (
            "any_size" in encodings or image != dataset.image
        ),
        "Convert with --encoding=raw, which needs no decoding.": encodings != {"raw"},
        "Keep the bucket in this region, or free enough disk for the shards to be fetched once.": (
            any(storage.is_remote(shard.path) for shard in shards)
        ),
    }
    text = " ".join(remedy for remedy, applies in remedies.items() if applies)
    return text or "Put the shards on a faster disk, or use a smaller --image_size."
