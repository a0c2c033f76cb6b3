"""Slides with their patients, labels and splits, and the check that no patient is on two sides."""
