"""Supervision: slides are read in child processes, so that a decoder's crash costs one slide and not the run."""
