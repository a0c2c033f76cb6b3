"""A slide that is known to be sound, to tell a bad slide from a worker that dies on everything."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from slidewise.engine.core.errors import writing
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.task import Request, Task
from slidewise.engine.store.store import create_store

SIDE_PX = 768


@contextmanager
def control_task(like: Task) -> Iterator[Task]:
    """The same settings and encoders, on a small synthetic slide with a store of its own."""
    from slidewise.engine.sample.kidney import draw_kidney
    from slidewise.engine.slides.svs import write_svs

    settings = like.request.settings
    pixels, side = draw_kidney(SIDE_PX, SIDE_PX, 0.5, seed=0).pixels, max(SIDE_PX, 2 * settings.tile)
    with ExitStack() as stack:
        with writing(Path(gettempdir())):
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="slidewise-", ignore_cleanup_errors=True)))
            path = write_svs(folder / "control.svs", pixels, settings.mpp, size=(side, side))
        yield Task(Source("control", path), Request(settings), create_store(folder), like.encoders, "", None)
