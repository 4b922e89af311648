"""The main job where JAX is the only framework, as on Colab's TPUs."""

import csv
import json
import os
import subprocess
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.pipeline import helpers

# With these entries an import fails, and `find_spec` returns None, as if they were not installed.
RUN_COMMAND = """
import runpy, sys
sys.modules.update(dict.fromkeys(["tensorflow", "tensorflow_text", "tensorflow_datasets"]))
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def test_main_job_runs_without_tensorflow(tmp_path):
    from keras_hub.models import ResNetBackbone

    def run_command(*arguments, exit_code=0):
        environment = {name: value for name, value in os.environ.items() if "KERAS" not in name}
        command = [sys.executable, "-c", RUN_COMMAND, *arguments]
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.returncode == exit_code, process.stderr
        assert "Traceback" not in process.stderr
        return process.stderr if exit_code else process.stdout

    backbone = ResNetBackbone([64], [7], [64, 128, 256, 512], [2] * 4, [1, 2, 2, 2], "basic_block")
    backbone.save_to_preset(tmp_path / "resnet18")
    helpers.write_class_directories(tmp_path / "photos", shape=(32, 32), train=96, validation=12)
    run_command("tools.make_tfrecords", "--source=photos", "--output=shards")
    flags = ["--pretrained=resnet18", "--steps=24", "--batch_size=12", "--augment=none"]
    metrics = json.loads(run_command("pipeline.train", "--data=shards", "--output=run", *flags))
    assert metrics["backend"] == "jax"
    assert metrics["validation"]["accuracy"] > 0.9
    assert "<svg" in (tmp_path / "run/report.html").read_text()
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("val_loss")] == [8, 16, 24]
    evaluation = json.loads(run_command("pipeline.evaluate", "--run=run", "--data=shards"))
    assert evaluation["accuracy"] == metrics["validation"]["accuracy"]
    run_command("pipeline.predict", "--run=run", "--data=photos/validation", "--output=labels.csv")
    with open(tmp_path / "labels.csv") as file:
        is_correct = [row["label"] in row["id"] for row in csv.DictReader(file)]
    assert sum(is_correct) / 12 == evaluation["accuracy"]
    run_command("pipeline.export", "--run=run", "--output=model.keras")
    message = run_command("pipeline.export", "--run=run", "--output=saved_model", exit_code=1)
    assert "needs TensorFlow" in message
    assert "validation" in run_command("tools.describe", "--data=shards", "--verify")
