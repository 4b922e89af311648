"""What differs between classification and segmentation: targets, loss, metrics."""
