"""Encoders rewritten for a GPU."""
