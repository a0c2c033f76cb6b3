"""Tensors in, tensors out: no files, no slides."""
