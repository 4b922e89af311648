"""Labels, splits and masks stored in tables."""
