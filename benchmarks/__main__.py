"""python -m benchmarks --cifar10=CIFAR/train"""

import tempfile
from typing import Annotated, Any

from benchmarks.commands import benchmark_commands, benchmark_startup
from benchmarks.conversion import conversion
from benchmarks.input import benchmark_input
from benchmarks.training import benchmark_training
from pipeline.utils.cli import run_command
from tools.make_tfrecords import make_tfrecords


def run_benchmarks(
    cifar10: Annotated[str, "Class directories of 32 px PNG files: CIFAR-10's train."],
    flowers: Annotated[str | None, "Class directories of JPEG photographs, for 224 px."] = None,
    repeats: Annotated[int, "Number of timings of each candidate."] = 3,
) -> dict[str, Any]:
    """Times conversion, input, training and the other commands, and their baselines."""
    results = {
        "conversion": conversion(cifar10, flowers, flowers, repeats),
        "input at 32 px": benchmark_input(cifar10, 32, 256, repeats),
    }
    if flowers:
        results["input at 224 px"] = benchmark_input(flowers, 224, 64, repeats)
        results["input from 512 px"] = benchmark_input(flowers, 224, 64, repeats, stored_size=512)
        results["commands"] = benchmark_commands(flowers, repeats=repeats)
    with tempfile.TemporaryDirectory() as shards:
        make_tfrecords(source=cifar10, output=shards)
        results["training"] = benchmark_training(shards, repeats=repeats)
    return results | {"start": benchmark_startup(repeats)}


if __name__ == "__main__":
    run_command(run_benchmarks)
