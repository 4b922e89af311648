import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.devices.detection import GENERATIONS, create_tpu, parse_tpu_name
from pipeline.devices.selection import DeviceConfig
from pipeline.planning.batch_size import plan_batch

SMALL_EXAMPLE_BYTES, LARGE_EXAMPLE_BYTES = 300_000, 400_000_000


def plan_for_tpu(name, example_count=10**6, example_bytes=SMALL_EXAMPLE_BYTES, requested_size=None):
    accelerator = parse_tpu_name(name)
    return plan_batch(
        DeviceConfig(accelerator, "jax", accelerator.device_count),
        example_count,
        example_bytes,
        requested_size,
    )


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("v2-8", 512),
        ("v3-8", 1024),
        ("v5e-1", 128),
        ("v5e-8", 1024),
        ("v6e-8", 2048),
        ("v3-32", 4096),
    ],
)
def test_batch_size_scales_with_memory_and_device_count(name, size):
    assert plan_for_tpu(name).size == size


def test_batch_size_decreases_to_its_minimum():
    assert plan_for_tpu("v3-8", example_bytes=LARGE_EXAMPLE_BYTES).size == 128
    assert plan_for_tpu("v3-8", example_count=700).size == 256
    assert [plan_for_tpu("v3-8", example_count=n).size for n in (1, 63, 65)] == [64, 64, 64]
    assert plan_for_tpu("v3-256", example_count=1).size == 256


def test_requested_batch_size_is_rounded():
    assert plan_for_tpu("v3-8", requested_size=500).size == 512


def test_out_of_memory_halves_a_default_batch_and_accumulates_a_requested_one():
    assert (
        plan_for_tpu("v3-8").reduce_memory().size,
        plan_for_tpu("v3-8").reduce_memory().micro_batch_count,
    ) == (
        512,
        1,
    )
    accumulated = plan_for_tpu("v3-8", requested_size=1024).reduce_memory()
    assert (accumulated.size, accumulated.micro_batch_count) == (1024, 2)


@given(
    st.sampled_from(list(GENERATIONS)),
    st.integers(1, 600),
    st.integers(1, 10**7),
    st.integers(1, 10**11),
    st.none() | st.integers(1, 10**5),
)
def test_batch_stays_divisible_after_every_memory_reduction(
    generation, device_count, example_count, size, requested_size
):
    batch = plan_batch(
        DeviceConfig(create_tpu(generation, device_count), "jax", device_count),
        example_count,
        size,
        requested_size,
    )
    while batch:
        assert batch.size >= 64
        assert batch.size % 64 == batch.size % (device_count * batch.micro_batch_count) == 0
        last, batch = batch, batch.reduce_memory()
    assert last.size == device_count * last.micro_batch_count
