"""Networks that take uint8 pixels, written in Keras alone."""
