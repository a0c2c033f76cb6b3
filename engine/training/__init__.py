"""Self-supervised training. `run.train` is the entry point, and `loop.py` the loop that all methods share."""
