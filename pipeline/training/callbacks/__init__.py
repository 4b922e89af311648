"""Everything that happens between training steps."""
