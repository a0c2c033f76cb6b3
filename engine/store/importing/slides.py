"""Match imported features to their slides, and learn what is needed of each slide to place its tiles."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from unicodedata import normalize

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.text import some
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.source import Source, without_suffix
from slidewise.engine.slides.base import XY, Slide
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.tissue.scale import resolve_scale


class SlideNames:
    """The tools name a feature file after its slide's file. STAMP keeps the slide's folders, and the others do not."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._by_id: dict[str, Source] = {}
        self._by_file_name: dict[str, list[Source]] = defaultdict(list)
        for source in sources:
            self._by_id[_plain(source.id)] = source
            self._by_file_name[_plain(source.path.name)].append(source)

    def find(self, name: str) -> Source | None:
        """The slide of the feature file with this name, if there is one. It is an error if several could be."""
        name = _plain(name)
        if name in self._by_id:
            return self._by_id[name]
        namesakes = self._by_file_name.get(name.rpartition("/")[2], [])
        candidates = [source for source in namesakes if _folders_agree(name, source)]
        if len(candidates) > 1:
            raise SlideError(
                f"several slides have its name ({some([each.path for each in candidates], 3)}); "
                "give a manifest as --slides, with the name of the features as the right one's slide_id"
            )
        return candidates[0] if candidates else None


def _folders_agree(name: str, source: Source) -> bool:
    """Either may have been given from a higher folder than the other. But `a/1` is never the slide `b/1`."""
    return _plain(source.path.as_posix()).endswith(f"/{name}") or name.endswith(f"/{_plain(source.id)}")


def _plain(name: str) -> str:
    """The tools cut only the last suffix, so `case.ome.tif` leaves `case.ome`."""
    return normalize("NFC", without_suffix(name).removesuffix(".ome"))


@dataclass(frozen=True)
class LinkedSlide:
    """The facts of a slide that could be opened."""

    source: Source
    fingerprint: str
    format: str
    size: tuple[int, int]
    downsamples: list[XY]
    exact_levels: list[int]  # those whose pixels can be read as they are stored
    bounds: tuple[int, int, int, int] | None
    stated_mpp: XY | None  # the file's own, if it is believable
    mpp: XY | None  # the one that `embed` would take
    mpp_source: str | None

    def level_for(self, downsample: float) -> int:
        """The coarsest level that is fine enough for so many level-0 pixels to a pixel."""
        return max(
            (level for level in self.exact_levels if max(self.downsamples[level]) <= 1.01 * downsample), default=0
        )


def link_slide(source: Source, slide_mpp: float | None, reader: SlideReader) -> LinkedSlide:
    """Open the slide in the reader's child process. Raises SlideError if that fails."""
    if source.problem:
        raise SlideError(source.problem)
    return reader.call(source.files, _describe, source, fingerprint(source), slide_mpp)


def _describe(slide: Slide, source: Source, mark: str, slide_mpp: float | None) -> LinkedSlide:
    scale = None
    if source.mpp or slide.mpp or slide_mpp:
        with suppress(SlideError):
            scale = resolve_scale(slide.scale, source.mpp, slide_mpp)
    return LinkedSlide(
        source=source,
        fingerprint=mark,
        format=slide.format,
        size=(slide.width, slide.height),
        downsamples=[level.downsample for level in slide.levels],
        exact_levels=[number for number, level in enumerate(slide.levels) if not level.interpolated],
        bounds=slide.bounds,
        stated_mpp=slide.mpp,
        mpp=scale.mpp if scale else None,
        mpp_source=scale.source if scale else None,
    )
