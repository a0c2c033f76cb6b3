"""Timings and memory, which are measured here and never in tests."""
