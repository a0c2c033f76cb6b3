"""The one rule for a z-stack, which is a slide scanned at several depths of focus."""

from slidewise.engine.core.progress import Notice


def default_plane(planes: int) -> int:
    """The middle one, counted from 0: scanners centre a stack on the plane that they found sharpest."""
    return planes // 2


def plane_warnings(planes: int, chosen: int | None) -> list[str]:
    """What to tell the user of a slide with so many planes. `chosen` is None where OpenSlide chooses."""
    if planes < 2:
        return []
    which = "the scanner's default plane" if chosen is None else f"plane {chosen + 1}"
    return [Notice("focal-planes", f"it is a z-stack of {planes} focal planes, and only {which} was read")]
