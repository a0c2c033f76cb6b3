"""Tile encoders: from a name on the command line to a network with checked weights."""
