"""Engines place state on devices and run steps; everything else is shared."""
