"""Metrics, intervals, results and saved models."""
