"""Files that hold many images each: arrays, tables of pixels and the like."""
