"""Detection and backend selection, on fake sysfs trees, packages and environments."""

import os
import socket
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from image_shards.errors import TransientError, UserError
from pipeline.devices import detection
from pipeline.devices.selection import INSTALL_FOR_TPU, select_devices
from pipeline.engines import jax_startup
from pipeline.engines.factory import start_engine
from tests.servers.fault_proxy import FaultInjectingProxy, Response
from tools.doctor import doctor

PCI_IDS = {
    "v2": ("0x0027", "0x004e"),
    "v3": ("0x0027", "0x004f"),
    "v4": ("0x005e", "0x0050"),
    "v5e": ("0x0063", "0x00af"),
    "v5p": ("0x0062", "0x00ad"),
    "v6e": ("0x006f", "0x00d1"),
    "7x": ("0x0076", "0x00f2"),
}


class FakeMachine:
    def __init__(self, root, monkeypatch):
        self.root, self.monkeypatch = root, monkeypatch
        self.add_pci_device(
            99, "0x1ae0", "0x0042", "0x0058"
        )  # Google's network card, on every cloud VM.
        monkeypatch.setattr(detection, "ROOT", root)
        monkeypatch.setattr("tools.doctor.ROOT", root)
        monkeypatch.setenv("PATH", str(root))
        monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")  # Until a test starts a fake metadata server.
        monkeypatch.delitem(sys.modules, "keras", raising=False)
        for name in (
            "KAGGLE_KERNEL_RUN_TYPE",
            "COLAB_RELEASE_TAG",
            "CUDA_VISIBLE_DEVICES",
            "KERAS_BACKEND",
        ):
            monkeypatch.delenv(name, raising=False)

    def write_file(self, name, text):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
        return path

    def add_pci_device(self, slot, vendor, device, subsystem, function=0):
        for name, text in {
            "vendor": vendor,
            "device": device,
            "subsystem_device": subsystem,
        }.items():
            self.write_file(f"sys/bus/pci/devices/0000:00:{slot:02}.{function}/{name}", text)

    def add_tpu(self, generation, chip_count):
        for slot in range(chip_count):
            for function in range(2 if generation == "7x" else 1):
                self.add_pci_device(slot, "0x1ae0", *PCI_IDS[generation], function)

    def install_packages(self, *packages):
        for name in packages:
            directory = f"site/{name.replace('-', '_')}-1.0.dist-info"
            self.write_file(f"{directory}/METADATA", f"Name: {name}\nVersion: 1.0")
        self.monkeypatch.syspath_prepend(self.root / "site")

    def set_nvidia_smi_output(self, *rows):
        script = "#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows)
        self.write_file("nvidia-smi", script).chmod(0o755)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    with patch.dict(os.environ):  # Starting an engine changes it.
        yield FakeMachine(tmp_path, monkeypatch)
        monkeypatch.undo()


@pytest.mark.parametrize(
    ("generation", "name", "device_count", "gib"),
    [
        ("v2", "TPU v2-8", 8, 8),
        ("v3", "TPU v3-8", 8, 16),
        ("v4", "TPU v4-8", 4, 32),
        ("v5e", "TPU v5e-4", 4, 16),
        ("v5p", "TPU v5p-8", 4, 95),
        ("v6e", "TPU v6e-4", 4, 32),
        ("7x", "TPU 7x-8", 8, 96),
    ],
)
def test_each_tpu_generation_is_detected(machine, generation, name, device_count, gib):
    machine.add_tpu(generation, 4)
    tpu = detection.detect_tpu()
    assert (tpu.name, tpu.device_count, tpu.memory_bytes) == (name, device_count, gib * 2**30)
    assert detection.parse_tpu_name(name.removeprefix("TPU ")) == tpu


@pytest.mark.parametrize(
    ("variables", "generation", "chip_count", "packages", "platform", "backend"),
    [
        (["COLAB_RELEASE_TAG"], "v5e", 1, ["libtpu"], "colab", "jax"),
        (["COLAB_RELEASE_TAG", "KAGGLE_KERNEL_RUN_TYPE"], "v5e", 8, ["libtpu"], "kaggle", "jax"),
        ([], "v6e", 8, ["libtpu", "tensorflow-tpu"], "cloud", "tensorflow"),
        ([], "7x", 4, ["libtpu", "tensorflow-tpu"], "cloud", "jax"),
    ],
)
def test_auto_selects_the_backend_for_each_platform(
    machine, variables, generation, chip_count, packages, platform, backend
):
    for name in variables:
        machine.monkeypatch.setenv(name, "1")
    machine.write_file("sys/class/dmi/id/product_name", "Google Compute Engine")
    machine.add_tpu(generation, chip_count)
    machine.install_packages(*packages)
    config = select_devices({})
    assert (detection.detect_platform(), config.backend, config.precision) == (
        platform,
        backend,
        "bfloat16",
    )
    assert config.replica_count == (1 if platform == "colab" else 8)
    assert select_devices({"max_devices": 1}).replica_count == 1


@pytest.mark.parametrize(
    ("generation", "options", "remedy"),
    [
        ("v5e", {}, r"pip install 'jax\[tpu\]'"),
        ("v3", {"backend": "tensorflow"}, "requirements/tpu-vm.txt"),
        ("7x", {"backend": "tensorflow"}, "does not run TensorFlow"),
        (None, {"tpu": "local"}, r"no TPU.*pip install 'jax\[tpu\]'"),
        (None, {"tpu": "my-pod"}, "inside Google Cloud.*requirements/tpu-vm.txt"),
        (None, {"tpu": "grpc://localhost:1"}, "requirements/tpu-vm.txt"),
        (None, {"simulate": "v9-8"}, "v2, v3"),
    ],
)
def test_unusable_tpu_is_an_error(machine, generation, options, remedy):
    if generation:
        machine.add_tpu(generation, 4)
    with pytest.raises(UserError, match=remedy):
        select_devices(options)


def test_tpu_initialization_failure_is_an_error(machine, capsys):
    machine.add_tpu("v3", 4)
    machine.install_packages("tensorflow-tpu")
    with pytest.raises(UserError, match=r"libtpu is not installed.*pip install"):
        start_engine(select_devices({}))
    machine.write_file("site/libtpu.py", "")
    machine.install_packages("libtpu")
    with pytest.raises(UserError, match=r"could not start TPU v3-8: .*\n.*pip install"):
        start_engine(select_devices({}))
    assert os.environ["TPU_LIBRARY_PATH"] == str(machine.root / "site/libtpu.so")
    assert "restart Python" in capsys.readouterr().err  # TensorFlow was imported before.


def test_unreachable_pod_is_an_error(machine):
    machine.install_packages("tensorflow-tpu")
    machine.monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-32")
    with socket.create_server(("127.0.0.1", 0)) as listening, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        first, second = (f"127.0.0.1:{s.getsockname()[1]}" for s in (listening, unused))
        pod = select_devices({"tpu": f"grpc://{first},{second}"})
        assert (pod.backend, pod.replica_count) == ("tensorflow", 32)
        with pytest.raises(TransientError, match=f"Cannot connect to the TPU at {second} "):
            start_engine(pod)


@pytest.mark.parametrize(
    ("backend", "variable", "value"),
    [
        ("tensorflow", "TF_CONFIG", "{cluster"),
        ("jax", "JAX_NUM_PROCESSES", "two"),
        ("jax", "JAX_NUM_PROCESSES", "2"),  # Without the coordinator's address.
    ],
)
def test_invalid_cluster_configuration_names_the_variable(machine, backend, variable, value):
    machine.monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match=variable):
        start_engine(select_devices({"backend": backend}))


def test_pod_host_joins_the_cluster_only_when_using_the_tpu(machine):
    machine.add_tpu("v5e", 4)
    machine.install_packages("libtpu")
    machine.monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "first,second")
    assert select_devices({}).host_count == 2
    assert select_devices({"tpu": "none", "backend": "jax"}).host_count == 1


def test_pod_size_follows_jax_variables(machine):
    machine.add_tpu("v5e", 4)
    machine.install_packages("libtpu")
    # Each variable takes precedence over those before it.
    machine.monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b")
    machine.monkeypatch.setenv("TPU_PROCESS_ADDRESSES", "a:1,b:1,c:1")
    assert select_devices({}).host_count == 3
    path = machine.write_file("addresses", "a:1,b:1,c:1,d:1")
    machine.monkeypatch.setenv("TPU_PROCESS_ADDRESSES_PATH", str(path))
    assert select_devices({}).host_count == 4
    machine.monkeypatch.setenv("MEGASCALE_NUM_SLICES", "2")
    assert select_devices({}).host_count == 8
    path.unlink()
    with pytest.raises(UserError, match="TPU_PROCESS_ADDRESSES_PATH"):
        select_devices({})


def test_pod_size_is_read_from_metadata_only_on_cloud_vm(machine):
    attributes = {
        "worker-network-endpoints": "a:0:10.0.0.1,b:1:10.0.0.2,c:2:10.0.0.3",
        "tpu-env": "ACCELERATOR_TYPE: 'v5litepod-12'\nMEGASCALE_NUM_SLICES: '2'\n",
    }

    def get_attribute(request):
        value = attributes.get(
            request.path.removeprefix("/computeMetadata/v1/instance/attributes/")
        )
        is_valid = value and request.headers["Metadata-Flavor"] == "Google"
        return Response(body=value.encode()) if is_valid else Response(404)

    machine.add_tpu("v5e", 4)
    machine.install_packages("libtpu")
    with FaultInjectingProxy(machine.root) as server:
        server.services[server.address] = get_attribute
        machine.monkeypatch.setenv("GCE_METADATA_IP", server.address)
        machine.monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
        assert select_devices({}).host_count == 1 and not server.requests
        machine.write_file("sys/class/dmi/id/product_name", "Google Compute Engine")
        assert select_devices({}).host_count == 6
        attributes.clear()
        assert select_devices({}).host_count == 1


@pytest.mark.parametrize(
    ("device_id", "device_class", "name"),
    [("0x0083", "0xff0000", "8i"), ("0x007c", "0xff0000", "8t"), ("0x0999", "0x120000", "0x0999")],
)
def test_tpu_of_unknown_size_takes_its_size_from_jax(machine, device_id, device_class, name):
    machine.add_pci_device(0, "0x1ae0", device_id, "0x0000")
    machine.write_file("sys/bus/pci/devices/0000:00:00.0/class", device_class)
    machine.write_file("sys/bus/pci/devices/0000:00:99.0/class", "0x020000")
    machine.install_packages("libtpu", "tensorflow-tpu")
    config = select_devices({})
    assert (config.accelerator.name, config.backend) == (f"1 x TPU {name}", "jax")

    device = SimpleNamespace(process_index=0, memory_stats=lambda: {"bytes_limit": 200 * 2**30})
    engine = SimpleNamespace(replica_count=2, host_count=1)
    machine.monkeypatch.setattr("jax.devices", lambda _: [device, device])
    machine.monkeypatch.setattr("jax.local_devices", lambda **_: [device, device])
    machine.monkeypatch.setattr("jax.process_count", lambda: 1)
    machine.monkeypatch.setattr(jax_startup, "_enable_compilation_cache", lambda _: None)
    assert len(jax_startup.initialize_jax(config)) == 2
    machine.monkeypatch.setattr("pipeline.engines.factory.import_keras", lambda: None)
    module = SimpleNamespace(JaxEngine=lambda _: engine)
    machine.monkeypatch.setitem(sys.modules, "pipeline.engines.jax_engine", module)
    assert start_engine(config)[1].describe().startswith(f"2 x TPU {name} (200 GiB a device)")


def test_auto_prefers_gpus_to_the_cpu_and_selects_precision(machine):
    machine.write_file("proc/cpuinfo", "flags : avx2")
    assert (select_devices({}).accelerator.kind, select_devices({}).precision) == ("cpu", "float32")
    machine.write_file("proc/cpuinfo", "flags : avx2 avx512_bf16")
    assert select_devices({}).precision == "bfloat16"
    machine.set_nvidia_smi_output(
        "0, GPU-a, Tesla T4, 15360, 3, 7.5", "1, GPU-b, Tesla T4, 15360, 3, 7.5"
    )
    assert select_devices({}).describe().startswith("2 x Tesla T4 (15 GiB")
    assert select_devices({}).precision == "float32"
    machine.set_nvidia_smi_output("0, GPU-a, A100, 40960, 3, 8.0", "1, GPU-b, A100, 40960, 3, 8.0")
    machine.monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert (select_devices({}).replica_count, select_devices({}).precision) == (1, "bfloat16")


@pytest.mark.parametrize(
    ("visible", "expected_name"),
    [("GPU-b2", "1 x T4"), ("0, 1", "2 x T4"), ("", "CPU"), ("-1", "CPU"), ("GPU-c", "CPU")],
)
def test_cuda_visible_devices_filters_gpus(machine, visible, expected_name):
    machine.set_nvidia_smi_output(
        "0, GPU-a1f0, T4, 15360, 3, 7.5", "1, GPU-b2e9, T4, 15360, 3, 7.5"
    )
    machine.monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert select_devices({}).accelerator.name == expected_name


def test_mig_instance_reports_its_own_memory(machine):
    machine.set_nvidia_smi_output(
        "GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-a1f0)",
        "  MIG 3g.40gb     Device  0: (UUID: MIG-77c1)",
        "  MIG 1g.10gb     Device  1: (UUID: MIG-90ab)",
    )
    machine.monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-90ab")
    assert select_devices({}).describe().startswith("1 x MIG 1g.10gb (9 GiB")
    assert "MIG 1g.10gb, 9.3 GiB" in doctor()


def test_auto_selects_jax_if_only_jax_supports_the_gpu(machine):
    machine.install_packages("tensorflow-cpu", "jax", "jax-cuda13-plugin")
    assert select_devices({}).backend == "tensorflow"
    machine.set_nvidia_smi_output("0, GPU-a, H100, 81559, 3, 9.0")
    assert select_devices({}).backend == "jax"
    machine.monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    assert select_devices({}).backend == "tensorflow"


def test_auto_selects_jax_without_tensorflow(machine):
    machine.monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert select_devices({}).backend == "jax"
    assert "No problems found" in doctor()
    with pytest.raises(UserError, match=r"--backend=jax, or run: pip install tensorflow"):
        select_devices({"backend": "tensorflow"})
    machine.monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(UserError, match="Neither TensorFlow nor JAX"):
        select_devices({})
    assert "Problem: Neither TensorFlow nor JAX" in doctor()


def test_doctor_reports_outdated_keras(machine):
    machine.install_packages("keras")
    assert "Problem: Keras 3.16 is required" in doctor()


def test_doctor_names_each_problem_with_its_remedy(machine):
    assert "No problems found" in doctor()
    machine.add_tpu("v5e", 8)
    machine.install_packages("tensorflow-cpu")
    (link := machine.root / "proc/4321/fd/7").parent.mkdir(parents=True)
    link.symlink_to("/dev/vfio/0")
    report = doctor()
    for expected in (
        "TPU v5e-8",
        INSTALL_FOR_TPU["jax"],
        "kill 4321",
        "overwrite each other",
    ):
        assert expected in report
