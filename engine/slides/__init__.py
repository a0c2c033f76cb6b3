"""Slide formats behind one narrow interface: `base.Slide`, which `formats.open_slide` returns."""
