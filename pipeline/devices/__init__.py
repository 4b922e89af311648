"""Detects accelerators and selects the engine, without importing a framework."""
