"""The `shardline` command, which runs one of the `python -m` commands."""

import runpy
import sys

# Each command's module and summary.
COMMANDS = {
    "convert": ("tools.make_tfrecords", "Convert images into TFRecord shards."),
    "describe": ("tools.describe", "Show a dataset's classes, splits and audit."),
    "train": ("pipeline.train", "Train a model, or resume its run."),
    "evaluate": ("pipeline.evaluate", "Score a run on labeled data."),
    "predict": ("pipeline.predict", "Write a run's predictions for new images."),
    "export": ("pipeline.export", "Save a run's model for use without Shardline."),
    "compare": ("tools.compare", "Tabulate and plot several runs."),
    "doctor": ("tools.doctor", "Check the hardware, versions and credentials."),
}


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in COMMANDS:
        runpy.run_module(COMMANDS[name][0], run_name="__main__")
    elif name in ("--help", "-h"):
        print("Usage: shardline COMMAND [--name=value ...]\n")
        print(*(f"  {command:10}{text}" for command, (_, text) in COMMANDS.items()), sep="\n")
        print("\n`shardline COMMAND --help` lists a command's flags.")
    else:
        sys.exit(f"Error: Unknown command {name!r}. Choose from: {', '.join(COMMANDS)}.")


if __name__ == "__main__":
    main()
