"""The classic Fashion-MNIST network of the TPU tutorials."""

import keras
from keras import layers


def build_cnn(images: keras.KerasTensor, class_count: int) -> keras.Model:
    """Returns a model from uint8 `images` to float32 logits `(batch, class_count)`."""
    x = layers.Rescaling(1 / 255)(images)
    for filters in (64, 128, 256):
        x = layers.BatchNormalization()(x)
        x = layers.Conv2D(filters, 5, padding="same", activation="elu")(x)
        x = layers.Dropout(0.25)(layers.MaxPooling2D()(x))
    x = layers.Dense(256, activation="elu")(layers.Flatten()(x))
    logits = layers.Dense(class_count, name="logits")(layers.Dropout(0.5)(x))
    return keras.Model(images, logits, name="cnn")
