"""A small fork of maskrcnn-benchmark, under a name of its own."""
