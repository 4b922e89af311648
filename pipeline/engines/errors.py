"""The start-up errors that both engines raise."""

from image_shards.errors import UserError
from pipeline.devices.selection import INSTALL_FOR_TPU, DeviceConfig


def create_cluster_error(cause: Exception, variable_names: str) -> UserError:
    return UserError(f"This host could not join the cluster: {cause}\nCheck {variable_names}.")


def create_tpu_error(config: DeviceConfig, cause: Exception) -> UserError:
    reason = str(cause).strip().partition("\n")[0]
    return UserError(
        f"{config.backend} could not start {config.accelerator.name}: {reason}\nStop any other "
        f"process that holds the TPU. If none does, run: {INSTALL_FOR_TPU[config.backend]}"
    )


def create_device_count_error(config: DeviceConfig, available_count: int) -> UserError:
    return UserError(
        f"--simulate needs {config.device_count} CPU devices, but {config.backend} is already "
        f"initialized in this process with {available_count}. Restart Python."
    )
