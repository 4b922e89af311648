"""The input pipeline. Only `tf_data` imports a framework."""
