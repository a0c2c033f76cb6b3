"""Encoders rewritten for a CPU core."""
