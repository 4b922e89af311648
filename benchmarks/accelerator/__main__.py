"""python -m benchmarks.accelerator"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Unpack

from benchmarks.accelerator.workloads import WORKLOADS, Workload, shrink_workload, write_dataset
from benchmarks.timing import time_call, time_interleaved
from image_shards.utils.console import logger
from image_shards.utils.validation import check_choice
from pipeline.config.options import DeviceOptions
from pipeline.config.recipes import merge_recipe
from pipeline.devices.selection import select_devices
from pipeline.engines.factory import start_engine
from pipeline.planning.plan import create_plan
from pipeline.utils.cli import run_command


def benchmark_accelerator(
    workload: Annotated[list[str] | None, f"Any of {', '.join(WORKLOADS)}; all by default."] = None,
    repeats: Annotated[int, "The number of timings of each variant."] = 3,
    **options: Unpack[DeviceOptions],
) -> dict[str, Any]:
    """Times training with JAX on generated data, beside Keras's `fit` and timm.

    On a CPU, the batches and images are small.
    """
    for name in workload or ():
        check_choice("--workload", name, WORKLOADS)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # timm needs memory too.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    engine, devices = start_engine(select_devices({**options, "backend": "jax"}))
    from benchmarks.accelerator import flops, trainers

    workloads = {
        name: shrink_workload(WORKLOADS[name]) if devices.on_cpu else WORKLOADS[name]
        for name in workload or WORKLOADS
    }
    matmul_rate = flops.measure_matmul_rate(512 if devices.on_cpu else 8192, devices.precision)
    results: dict[str, Any] = {
        "device": devices.describe(),
        "matmul_tflops": round(matmul_rate / 1e12, 2),
    }
    variants: dict[str, dict[str, Callable[[int], Any]]] = {}
    batch_sizes, image_flops = {}, {}
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        run_timm = None
        has_timm = devices.device_kind == "gpu" and importlib.util.find_spec("timm")
        if has_timm and "resnet50" in workloads:
            run_timm = stack.enter_context(_start_timm(workloads["resnet50"]))
            timm_compilation = ThreadPoolExecutor(1).submit(time_call, partial(run_timm, 1))
        for name, case in workloads.items():
            dataset = write_dataset(case, directory / name)
            plan = create_plan(merge_recipe(case.settings), {}, dataset, devices, None)
            model, peer_model = (trainers.build_model(engine, plan, dataset) for _ in range(2))
            batch_sizes[name], image_flops[name] = (
                plan.batch.size,
                flops.count_training_flops(model),
            )
            variants[name] = trainers.create_shardline_trainers(
                engine, plan, dataset, model, case.heavy_augment
            )
            variants[name]["keras fit"] = trainers.create_keras_trainer(plan, dataset, peer_model)
        # Everything compiles before anything is timed. With several replicas, collectives that are
        # launched from several threads could deadlock.
        with ThreadPoolExecutor(len(variants) if engine.replica_count == 1 else 1) as executor:
            compile_times = executor.map(_time_first_steps, variants, variants.values())
            compile_seconds = dict(zip(variants, compile_times, strict=True))
        if run_timm:
            compile_seconds["resnet50"]["timm"] = timm_compilation.result()
            variants["resnet50"]["timm"] = run_timm
        for name, case in workloads.items():
            timers = {
                variant: partial(time_call, partial(run_steps, case.timed_steps))
                for variant, run_steps in variants[name].items()
            }
            results[name] = {"batch_size": batch_sizes[name]}
            for variant, timing in time_interleaved(timers, repeats).items():
                rate = case.timed_steps * batch_sizes[name] / timing["median_seconds"]
                device_count = 1 if variant in ("keras fit", "timm") else engine.replica_count
                results[name][variant] = {
                    "compile_seconds": round(compile_seconds[name][variant], 1),
                    "images_per_second": round(rate),
                    "spread": round(timing["max_seconds"] / timing["min_seconds"] - 1, 3),
                    "matmul_share": round(rate * image_flops[name] / matmul_rate / device_count, 3),
                }
    return results


def _time_first_steps(name: str, variants: dict[str, Callable[[int], Any]]) -> dict[str, float]:
    """Returns the seconds of each variant's first step, which compiles it."""
    seconds = {}
    for variant, run_steps in variants.items():
        seconds[variant] = time_call(partial(run_steps, 1))
        logger.info(f"Compiled {name}, {variant}: {seconds[variant]:.1f} s")
    return seconds


@contextmanager
def _start_timm(workload: Workload) -> Iterator[Callable[[int], None]]:
    arguments = (workload.settings["batch_size"], workload.image_size, workload.class_count)
    command = [sys.executable, "-m", f"{__package__}.timm_peer", *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def run_steps(step_count: int) -> None:
            assert peer.stdin and peer.stdout
            print(step_count, file=peer.stdin, flush=True)
            if not peer.stdout.readline():
                raise RuntimeError(f"timm's process ended with exit code {peer.wait()}.")

        yield run_steps


if __name__ == "__main__":
    run_command(benchmark_accelerator)
