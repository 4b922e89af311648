"""Counts the hosts of a TPU pod by the rule of JAX's cluster detection, without importing JAX."""

import os
import re
import urllib.request
from pathlib import Path

from image_shards.errors import UserError
from pipeline.devices.detection import detect_platform

METADATA_TIMEOUT_SECONDS = 5


def count_pod_hosts() -> int:
    """Returns the number of hosts in all slices of this machine's TPU; 1 if it is not a pod.

    GKE, Colab and Kaggle describe the pod by environment variables. A Compute Engine VM has them
    only on its metadata server.

    Raises:
        UserError: The file in TPU_PROCESS_ADDRESSES_PATH is unreadable.
    """
    addresses, slice_count = _read_address_variables(), os.environ.get("MEGASCALE_NUM_SLICES")
    if not addresses and detect_platform() == "cloud" and "TPU_SKIP_MDS_QUERY" not in os.environ:
        addresses = _fetch_attribute("worker-network-endpoints")
        if addresses and not slice_count:
            match = re.search(r"MEGASCALE_NUM_SLICES: *'?(\d+)", _fetch_attribute("tpu-env"))
            slice_count = match[1] if match else None
    return (addresses.count(",") + 1) * int(slice_count or 1)


def _read_address_variables() -> str:
    if not (path := os.environ.get("TPU_PROCESS_ADDRESSES_PATH")):
        return os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES", "")
    try:
        return Path(path).read_text().strip()
    except OSError as error:
        raise UserError(
            f"TPU_PROCESS_ADDRESSES_PATH is unreadable ({error}). Correct it, or unset it."
        ) from None


def _fetch_attribute(name: str) -> str:
    """Returns an attribute of this VM, or an empty string if it is unavailable."""
    host = os.environ.get("GCE_METADATA_IP", "metadata.google.internal")
    request = urllib.request.Request(
        f"http://{host}/computeMetadata/v1/instance/attributes/{name}",
        headers={"Metadata-Flavor": "Google"},
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # It is link-local.
    try:
        with opener.open(request, timeout=METADATA_TIMEOUT_SECONDS) as response:
            return str(response.read().decode())
    except OSError:
        return ""
