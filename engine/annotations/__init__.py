"""Annotated regions, read from the files that annotation tools write."""
