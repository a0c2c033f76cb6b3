"""Annotated regions, read from the files that annotation tools write.

`reader` picks the format (`geojson`, `asap`, `aperio` or `halo`), `placing` lays the regions on their slide,
`classes` says which of them are holes, and `cover` measures how much of each tile they cover.
"""
