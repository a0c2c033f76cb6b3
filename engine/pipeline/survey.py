"""What can be told of one source before any encoding: its format, scale, problems and number of tiles.

The work is done in a child process. The caller imports this too, so the readers are imported only when used.
"""

from dataclasses import dataclass, field, replace
from importlib import import_module

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.settings import Settings
from slidewise.engine.inputs.source import Source

MAX_SURVEY_PX = 400_000_000  # a slide whose overview needs more is not decoded just to count its tiles


@dataclass(frozen=True)
class Survey:
    """What `inspect` found out about one input."""

    id: str
    path: str
    patient: str | None = None
    format: str | None = None
    width: int | None = None
    height: int | None = None
    levels: int | None = None
    mpp: tuple[float, float] | None = None
    mpp_source: str | None = None
    stated_scale: str | None = None
    level: int | None = None  # the one that would be read
    tiles: int = 0
    tiles_exact: bool = True  # False: the whole area, tissue or not
    bytes: int = 0  # of its features
    problem: str | None = None  # why it would fail
    doubts: list[str] = field(default_factory=list)


def load_libraries() -> None:
    """Import what `survey` needs, ahead of its first call."""
    for name in ("slidewise.engine.slides.formats", "slidewise.engine.tissue.tiling", "scipy.ndimage"):
        import_module(name)


def survey(source: Source, settings: Settings, slide_mpp: float | None) -> Survey:
    """Open one source and find its tissue. Whatever would make `embed` fail it is in the result's `problem`."""
    from slidewise.engine.slides.formats import open_slide
    from slidewise.engine.tissue.overview import overview_level, read_overview
    from slidewise.engine.tissue.scale import choose_level, resolve_scale
    from slidewise.engine.tissue.tiling import tile_slide

    found = Survey(source.id, str(source.path), source.patient)
    if source.patches:
        return replace(found, format="patches", tiles=len(source.patches))
    try:
        with open_slide(*source.files) as slide:
            base = slide.levels[0]
            found = replace(found, format=slide.format, width=base.width, height=base.height, levels=len(slide.levels))
            found = replace(found, stated_scale=slide.scale.raw)
            scale = resolve_scale(slide.scale, source.mpp, slide_mpp)
            found = replace(found, mpp=scale.mpp, mpp_source=scale.source)
            level = choose_level(slide, scale, settings.mpp)

            coarse = slide.levels[overview_level(slide, scale)[0]]
            if coarse.width * coarse.height > MAX_SURVEY_PX:
                step = (settings.tile - settings.overlap) * settings.mpp
                tiles = int(base.width * scale.mpp[0] / step) * int(base.height * scale.mpp[1] / step)
                return replace(found, level=level, tiles=tiles, tiles_exact=False, doubts=["it has no small level"])
            tiling = tile_slide(
                slide, scale, read_overview(slide, scale, level), settings, source.mask, level, source.regions
            )
            doubts = list(tiling.doubts)
            if tiling.why_empty:
                doubts.append(tiling.why_empty)
            if tiling.overview.unreadable.any():
                doubts.append("some stored tiles cannot be read")
            return replace(found, level=level, tiles=len(tiling.grid), doubts=doubts)
    except SlideError as error:
        return replace(found, problem=str(error))
