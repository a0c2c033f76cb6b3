"""Tiles and their views, for training."""
