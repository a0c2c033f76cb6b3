"""One training run from start to end: its folder, its loop, its logs and its report. Start at `run`."""
