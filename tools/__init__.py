"""Commands for data and for the machine."""
