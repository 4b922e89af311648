"""python -m pipeline.export"""

import os
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from typing import Annotated

from image_shards import storage
from image_shards.errors import UserError
from image_shards.utils.console import logger
from pipeline.devices.selection import has_tensorflow
from pipeline.engines.factory import import_keras, import_tensorflow
from pipeline.runs.directory import read_config
from pipeline.runs.files import WEIGHTS_FILE
from pipeline.runs.model_io import load_model
from pipeline.utils.cli import run_command

__all__ = ["export"]


def export(
    run: Annotated[str, "A finished run's directory."],
    output: Annotated[str, "A file ending in .keras, or else a new directory for a SavedModel."],
) -> str:
    """Saves a run's model, from uint8 images to logits, for use without Shardline."""
    output = os.fspath(output)
    read_config(os.fspath(run))
    if output.endswith((".h5", ".tflite", ".onnx", ".pb")):
        raise UserError(
            f"--output must end in .keras or be a directory. {WEIGHTS_FILE} is in the run."
        )
    if storage.list_files(output) if storage.is_directory(output) else storage.exists(output):
        raise UserError(f"--output={output} already exists. Name a new one.")
    is_saved_model = not output.endswith(".keras")
    if is_saved_model and not has_tensorflow():
        raise UserError(
            f"--output={output} is a SavedModel, which needs TensorFlow. Run: pip install "
            "tensorflow, or give an --output that ends in .keras."
        )
    if is_saved_model:
        import_tensorflow()
    import_keras()
    from image_models.build import list_layers
    from image_models.inference_mode import pin_inference_mode
    from pipeline.runs.user_model import check_serializable

    model = pin_inference_mode(load_model(run), pin_resizing=True)
    if not is_saved_model:
        try:
            check_serializable(model)
        except NotImplementedError as error:
            raise UserError(
                f"--output={output} cannot describe the model: {error}. Define get_config, or "
                "export a SavedModel to a directory."
            ) from None
        modules = {type(layer).__module__: type(layer).__name__ for layer in list_layers(model)}
        if custom_classes := [
            name for module, name in modules.items() if module.split(".")[0] != "keras"
        ]:
            logger.warning(
                f"Loading {output} needs the code of {', '.join(custom_classes)}: import it, or "
                "pass it as custom_objects. A SavedModel needs no code."
            )
        with storage.write_atomically(output) as local_path:
            model.save(local_path)
        return output
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(StringIO()):
        model.export(directory, verbose=False)
        # The graph goes last, because a directory without it does not open.
        for file in sorted(storage.list_files(directory), key=lambda f: f.name == "saved_model.pb"):
            storage.copy(storage.join(directory, file.name), storage.join(output, file.name))
    return output


if __name__ == "__main__":
    run_command(export)
