"""File formats: TFRecord, `tf.train.Example`, targets, tables, manifests and fingerprints."""
