"""The JPEGs that the page shows: the squares of the deep zoom, and tiles' thumbnails."""

from functools import partial
from threading import Semaphore

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.settings import usable_cores
from slidewise.engine.core.threads import in_background
from slidewise.engine.slides.base import XY
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.store.store import Store
from slidewise.engine.workers.worker import CrashError
from slidewise.viewer.catalog import Entry
from slidewise.viewer.drawing import Window
from slidewise.viewer.rendering import Picture, render, warm_up
from slidewise.viewer.sources import CheckedSlide, Sources

SQUARE_PX = 512
THUMBNAIL_PX = 256
MAX_THREADS = 4
TIMEOUT_S = 60.0  # enough to open the largest plain image from a slow disk


def stretch(mpp: XY | None) -> XY:
    """Screen pixels per level-0 pixel at full size: more along one axis where pixels are not square."""
    if mpp is None or max(mpp) < 1.01 * min(mpp):
        return 1.0, 1.0
    return mpp[0] / min(mpp), mpp[1] / min(mpp)


class Pictures:
    """Draws slides in a child process, so that a slide that crashes its decoder does not end the server."""

    def __init__(self, store: Store) -> None:
        self.reader = SlideReader(TIMEOUT_S)
        self._threads = Semaphore(min(usable_cores(), MAX_THREADS))
        self.sources = Sources(self.reader, store)

    def start(self) -> None:
        """Start the child process now, and not at the first picture."""
        in_background(partial(self.reader.worker.call, warm_up))

    def close(self) -> None:
        """End the child process."""
        self.reader.close()

    def square(self, entry: Entry, halvings: int, column: int, row: int) -> Picture:
        """One square of the slide, after it has been halved in size so many times."""
        with self._threads:
            slide = self.sources.open(entry)
            step_x, step_y = (2**halvings / factor for factor in stretch(slide.mpp))
            corner = (column * SQUARE_PX * step_x, row * SQUARE_PX * step_y)
            return self._render(slide, Window(corner, (step_x, step_y), SQUARE_PX))

    def thumbnail(self, entry: Entry, x: int, y: int) -> Picture:
        """The stored tile whose top left corner is at x, y."""
        entry.row_at(x, y)
        width, height = entry.tile_level0
        window = Window((x, y), (width / THUMBNAIL_PX, height / THUMBNAIL_PX), THUMBNAIL_PX)
        with self._threads:
            return self._render(self.sources.open(entry), window)

    def _render(self, slide: CheckedSlide, window: Window) -> Picture:
        try:
            return self.reader.call(slide.files, render, slide.key, window, slide.icc)
        except CrashError as error:
            raise SlideError(f"{slide.files.paths[0]} cannot be shown: {error}.") from error
