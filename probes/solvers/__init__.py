"""The numerical methods below the probes, and the choice of a library for each."""
