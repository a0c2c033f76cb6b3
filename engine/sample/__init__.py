"""Synthetic slides, for the demo, `doctor` and the tests."""
