"""Results as files: one offline page, its figures, and the same numbers as JSON and CSV."""
