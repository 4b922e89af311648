"""The trainer, its step and its callbacks, and recovery from failures."""
