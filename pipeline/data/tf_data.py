"""Training input for a TensorFlow pod, whose remote workers cannot run Python."""

import math
from functools import partial

import numpy as np
import tensorflow as tf

from image_shards.dataset import UNKNOWN_LABEL, VOID, Dataset, ImageSpec, RecordLayout
from image_shards.formats.targets import TargetCodec, get_target_codec
from image_shards.formats.targets.vectors import SoftLabelCodec
from pipeline.data.ordering import MAX_WINDOW_SHARDS, ShardSlice, get_host_slices
from pipeline.types import Batch, Tensor
from pipeline.utils.autograph import without_autograph

SHUFFLE_BUFFER_RECORDS = 8192
SHUFFLE_BUFFER_BYTES = 2**28


def create_pod_dataset(
    dataset: Dataset,
    image_spec: ImageSpec,
    seed: int,
    offset: int,
    host_index: int,
    host_count: int,
    batch_size: int,
) -> tf.data.Dataset:
    """Returns one worker's repeated shuffled batches. `offset` counts all workers' examples."""
    split = dataset.splits["train"]
    slices = get_host_slices(split.shards, host_index, host_count)
    slices = slices or get_host_slices(split.shards, 0, 1)
    layouts = list(dict.fromkeys(shard_slice.shard.layout for shard_slice in slices))
    paths = tf.constant([shard_slice.shard.path for shard_slice in slices])
    layout_indices = tf.constant(
        [layouts.index(shard_slice.shard.layout) for shard_slice in slices]
    )
    counts = [shard_slice.example_count for shard_slice in slices]
    masks = list(map(_create_record_mask, slices))
    record_masks = tf.RaggedTensor.from_row_lengths(np.concatenate(masks), list(map(len, masks)))
    first_epoch, skip_count = divmod(offset // host_count, sum(counts))
    codec = get_target_codec(dataset, "train")
    record_bytes = max(1, sum(shard.size_bytes for shard in split.shards) // split.example_count)
    buffer_size = min(SHUFFLE_BUFFER_RECORDS, max(256, SHUFFLE_BUFFER_BYTES // record_bytes))

    def read_slice(index: Tensor) -> tf.data.Dataset:
        is_selected = tf.data.Dataset.from_tensor_slices(record_masks[index])
        pairs = tf.data.Dataset.zip(is_selected, tf.data.TFRecordDataset(paths[index]))
        pairs = pairs.filter(without_autograph(lambda is_selected, _: is_selected))
        # A truncated shard must raise an error instead of yielding fewer records.
        count = tf.constant(counts, tf.int64)[index]
        pairs = pairs.apply(tf.data.experimental.assert_cardinality(count))
        return pairs.map(without_autograph(lambda _, record: (record, layout_indices[index])))

    def read_epoch(epoch: Tensor) -> tf.data.Dataset:
        key = tf.random.fold_in(tf.stack([tf.constant(seed, tf.int64), epoch]), host_index)
        order = tf.random.experimental.stateless_shuffle(tf.range(len(slices)), key)
        indices = tf.data.Dataset.from_tensor_slices(order)
        thread_count = min(len(slices), MAX_WINDOW_SHARDS)
        records = indices.interleave(without_autograph(read_slice), thread_count, 1, thread_count)
        return _shuffle_records(records, buffer_size, key)

    def parse_record(record: Tensor, layout_index: Tensor) -> Batch:
        parsers = [
            partial(_parse_record, record, layout, codec, dataset.image, image_spec)
            for layout in layouts
        ]
        example: Batch = tf.switch_case(layout_index, parsers) if layouts[1:] else parsers[0]()
        return example

    records = tf.data.Dataset.counter(first_epoch).flat_map(without_autograph(read_epoch))
    examples = records.skip(skip_count).map(without_autograph(parse_record), tf.data.AUTOTUNE)
    return examples.batch(batch_size, drop_remainder=True).prefetch(2)


def _create_record_mask(shard_slice: ShardSlice) -> np.ndarray:
    """Returns whether each record of the file, up to the slice's last, belongs to the slice."""
    rows = np.arange(shard_slice.stored_shard.example_count)[shard_slice.rows]
    return np.isin(np.arange(rows[-1] + 1), rows)


def _shuffle_records(records: tf.data.Dataset, buffer_size: int, key: Tensor) -> tf.data.Dataset:
    """`Dataset.shuffle`, but without mixing in the process's global seed."""
    specs = tf.nest.flatten(records.element_spec)
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(records),
        buffer_size=buffer_size,
        seed=tf.cast(key[0], tf.int64),
        seed2=tf.cast(key[1], tf.int64),
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
        reshuffle_each_iteration=False,
    )
    return tf.data.experimental.from_variant(shuffled, records.element_spec)


def _parse_record(
    record: Tensor,
    layout: RecordLayout,
    codec: TargetCodec,
    stored_spec: ImageSpec,
    output_spec: ImageSpec,
) -> Batch:
    label = tf.io.VarLenFeature(layout.label_dtype)
    payload_keys = filter(None, [layout.image_key, layout.mask_key])
    schema = dict.fromkeys(payload_keys, tf.io.FixedLenFeature([], tf.string))
    features = tf.io.parse_single_example(record, schema | dict.fromkeys(layout.label_keys, label))

    def decode_pixels(key: str, is_raw: bool, channels: int) -> Tensor:
        if not is_raw:
            return tf.io.decode_image(features[key], channels, expand_animations=False)
        shape = (stored_spec.height, stored_spec.width, channels)
        return tf.reshape(tf.io.decode_raw(features[key], tf.uint8), shape)

    channels = stored_spec.channels
    image = decode_pixels(layout.image_key, layout.image_encoding == "raw", channels)
    if output_spec.intensity_range and layout.image_encoding != "raw":
        image = _scale_deep_png(features[layout.image_key], image, output_spec.intensity_range)
    image = _resize_to_spec(image, output_spec, is_mask=False)
    if channels != output_spec.channels:
        image = (tf.image.rgb_to_grayscale if channels == 3 else tf.image.grayscale_to_rgb)(image)
    if layout.mask_key:
        mask = decode_pixels(layout.mask_key, layout.mask_encoding == "raw", 1)
        return {"image": image, "label": _resize_to_spec(mask, output_spec, is_mask=True)[..., 0]}
    values = tf.concat([features[key].values for key in layout.label_keys], axis=0)
    return {"image": image, "label": _decode_label(values, layout, codec, output_spec)}


def _decode_label(
    values: Tensor, layout: RecordLayout, codec: TargetCodec, spec: ImageSpec
) -> Tensor:
    """`codec.decode_labels` for one record, in TensorFlow operations."""
    if isinstance(codec, SoftLabelCodec) and layout.label_dtype != codec.stored_dtype:
        label = _decode_label(values, layout, codec.hard_codec, spec)
        probabilities = label if label.shape.rank else tf.one_hot(label, codec.label_width)
        return tf.where(label < 0, math.nan, tf.cast(probabilities, codec.dtype))
    is_float = tf.as_dtype(codec.dtype).is_floating
    unknown = tf.constant(math.nan if is_float else UNKNOWN_LABEL, codec.dtype, [codec.label_width])
    values = tf.cast(values, codec.dtype) - layout.label_base
    label = tf.cond(tf.size(values) > 0, lambda: values, lambda: unknown)
    label = tf.reshape(label, tf.constant(codec.get_shape(spec), tf.int32))
    if label.shape.rank:
        return label
    class_count = len(codec.classes)
    message = f"A label is out of range for {class_count} classes. Check --label_base."
    with tf.control_dependencies([tf.debugging.Assert(label < class_count, [message])]):
        return tf.identity(label)


def _scale_deep_png(data: Tensor, pixels: Tensor, intensity_range: tuple[float, float]) -> Tensor:
    """Returns `pixels`, unless `data` is a 16-bit PNG, of which they hold only the high bytes."""
    low, high = intensity_range

    def scale_pixels() -> Tensor:
        values = tf.cast(tf.io.decode_png(data, pixels.shape[-1], tf.uint16), tf.float32)
        return tf.saturate_cast((values - low) * (255 / (high - low)) + 0.5, tf.uint8)

    is_png, is_deep = (
        tf.strings.substr(data, 1, 3) == "PNG",
        tf.strings.substr(data, 24, 1) == "\x10",
    )
    return tf.cond(is_png & is_deep, scale_pixels, lambda: pixels)


def _resize_to_spec(pixels: Tensor, spec: ImageSpec, is_mask: bool) -> Tensor:
    """Crops, pads or stretches one image or mask, as the converter would."""
    input_size, size = tf.shape(pixels)[:2], tf.constant([spec.height, spec.width])
    if spec.resize != "stretch":
        scale = (tf.reduce_max if spec.resize == "crop" else tf.reduce_min)(size / input_size)
        size = tf.maximum(1, tf.cast(tf.round(tf.cast(input_size, tf.float64) * scale), tf.int32))

    def resize_pixels() -> Tensor:
        if is_mask:
            return tf.image.resize(pixels, size, "nearest")
        return tf.saturate_cast(tf.image.resize(pixels, size, antialias=True) + 0.5, tf.uint8)

    resized = tf.cond(tf.reduce_all(size == input_size), lambda: pixels, resize_pixels)
    # The padding is zero, which this turns into void for a mask.
    invert = partial(tf.subtract, tf.constant(VOID, tf.uint8)) if is_mask else tf.identity
    output = invert(tf.image.resize_with_crop_or_pad(invert(resized), spec.height, spec.width))
    return tf.ensure_shape(output, (spec.height, spec.width, pixels.shape[-1]))
