"""Heads that map feature maps `(batch, height, width, channels)`, finest first, to logits."""

from keras import KerasTensor as Tensor
from keras import layers


def build_classifier_head(features: list[Tensor], class_count: int) -> Tensor:
    """Returns logits `(batch, class_count)` from the last feature map or vector."""
    pooled = features[-1]
    if pooled.ndim == 4:
        pooled = layers.GlobalAveragePooling2D()(pooled)
    # Zero initialization keeps the first noisy gradients out of pretrained layers.
    return layers.Dense(class_count, kernel_initializer="zeros", name="logits")(pooled)


def create_pyramid(features: list[Tensor], images: Tensor) -> list[Tensor]:
    """Resamples a plain transformer's maps to 4, 2, 1 and 1/2 times their size, as DPT does.

    A finer level comes from the uint8 `images`, since patches lose the outlines of thin objects.
    Maps that already differ in size are returned unchanged. A single map supplies every level.
    """
    if features[0].shape[1:3] != features[-1].shape[1:3]:
        return features
    first, second, third, last = (features * 4)[-4:]
    pixels = layers.Rescaling(1 / 64, offset=-2)(images)
    return [
        _apply_convolution(_apply_convolution(pixels, 16, 3, stride=2), 16, 3),
        _expand_patches(first, 48, 4),
        _expand_patches(second, 64, 2),
        _apply_convolution(third, 128, 1),
        layers.AveragePooling2D(2, padding="same")(_apply_convolution(last, 256, 1)),
    ]


def build_unet_head(features: list[Tensor], class_count: int, size: tuple[int, int]) -> Tensor:
    """Returns logits `(batch, *size, class_count)`, with a skip connection from each level."""
    x = _apply_convolution(features[-1], 128, 1)
    for skip, filters in zip(reversed(features[:-1]), (128, 64, 48, 32), strict=False):
        x = _apply_convolution(_upsample_and_concatenate(x, skip), filters, 3)
    return _compute_pixel_logits(x, class_count, size)


def build_deeplabv3plus_head(
    features: list[Tensor], class_count: int, size: tuple[int, int]
) -> Tensor:
    """Returns logits `(batch, *size, class_count)`, by atrous spatial pyramid pooling."""
    coarsest = features[-1]
    # The paper's rates of 6, 12 and 18 at stride 16 are halved for stride 32.
    branches = [_apply_convolution(coarsest, 128, 3, dilation) for dilation in (3, 6, 9)]
    context = layers.GlobalAveragePooling2D(keepdims=True)(coarsest)
    x = _apply_convolution(
        layers.Concatenate()([_apply_convolution(coarsest, 128, 1), *branches]), 128, 1
    )
    x = layers.Add()([x, layers.Conv2D(128, 1, activation="relu")(context)])
    x = _upsample_and_concatenate(x, _apply_convolution(features[-4:][0], 48, 1))
    return _compute_pixel_logits(
        _apply_convolution(_apply_convolution(x, 96, 3), 96, 3), class_count, size
    )


def _expand_patches(x: Tensor, filters: int, factor: int) -> Tensor:
    """Gives each of `factor` x `factor` positions within a patch its own projection."""
    x = layers.Conv2DTranspose(filters, factor, factor, use_bias=False)(x)
    return layers.Activation("relu")(layers.BatchNormalization()(x))


def _apply_convolution(
    x: Tensor, filters: int, kernel_size: int, dilation: int = 1, stride: int = 1
) -> Tensor:
    x = layers.Conv2D(
        filters, kernel_size, stride, padding="same", dilation_rate=dilation, use_bias=False
    )(x)
    return layers.Activation("relu")(layers.BatchNormalization()(x))


def _upsample_and_concatenate(coarse: Tensor, fine: Tensor) -> Tensor:
    return layers.Concatenate()([layers.Resizing(*fine.shape[1:3])(coarse), fine])


def _compute_pixel_logits(x: Tensor, class_count: int, size: tuple[int, int]) -> Tensor:
    return layers.Resizing(*size, name="logits")(layers.Conv2D(class_count, 1)(x))
