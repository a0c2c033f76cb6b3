"""Slide formats behind one interface: `base.Slide`, which `formats.open_slide` returns. Each has its own reader."""
