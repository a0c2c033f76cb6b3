"""Self-supervised training. `runs` drives one of the `methods` on `data`; the files here are the parts they share."""
