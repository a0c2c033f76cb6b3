"""Slide classification."""
