"""Archive search."""
