"""Wraps the public functions, so that a notebook displays their results.

Each result is a subclass of the function's own result type, and reads nothing until it is shown.
"""
