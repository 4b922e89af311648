"""python -m benchmarks.predict_peer MODEL DIRECTORY OUTPUT"""

import csv
import sys

from benchmarks.autotuning import disable_autotuning


def predict_with_keras(model_path: str, directory: str, output_path: str) -> None:
    """Predicts the images in `directory` as the Keras guides do."""
    import keras

    model = keras.models.load_model(model_path)
    images = keras.utils.image_dataset_from_directory(
        directory,
        labels=None,
        shuffle=False,
        batch_size=64,
        image_size=model.input_shape[1:3],
        crop_to_aspect_ratio=True,
        verbose=False,
    )
    labels = model.predict(disable_autotuning(images), verbose=0).argmax(axis=1)
    with open(output_path, "w", newline="") as file:
        csv.writer(file).writerows([("id", "label"), *zip(images.file_paths, labels, strict=True)])


if __name__ == "__main__":
    predict_with_keras(*sys.argv[1:])
