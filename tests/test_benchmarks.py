import json

from tests.pipeline import helpers


def test_accelerator_benchmark_runs_on_cpu():
    flags = ("--workload=cifar10_94", "--repeats=1", "--tpu=none")
    environment = {"XLA_FLAGS": "--xla_backend_optimization_level=0", "CUDA_VISIBLE_DEVICES": ""}
    process = helpers.start_python("-m", "benchmarks.accelerator", *flags, env=environment)
    results = json.loads(helpers.wait_for_output(process))["cifar10_94"]
    assert results.pop("batch_size") == 8
    variants = {"resident", "streamed", "resident, augmented", "streamed, augmented", "keras fit"}
    assert set(results) == variants
    assert all(result["compile_seconds"] > 0 for result in results.values())
