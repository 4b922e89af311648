"""Times training on this machine's TPU or GPU with JAX, on generated data."""
