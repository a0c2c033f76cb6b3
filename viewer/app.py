"""The routes. Each is a line or two that turns a request into a call; `guard.py` has already checked the token."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from fastapi import FastAPI, Query, Request, Response
from xstatic.pkg import leaflet

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.text import as_utf8
from slidewise.probes.search.settings import Exclude
from slidewise.viewer.catalog import Catalog, Entry, UnknownError
from slidewise.viewer.neighbours import Neighbours
from slidewise.viewer.overlays import Overlays, Values
from slidewise.viewer.pictures import SQUARE_PX, Pictures, stretch
from slidewise.viewer.rendering import Picture

# FastAPI reports requests, with their addresses, to any OpenTelemetry provider that the process or its environment
# sets up. Releases from before that feature ignore this argument.
NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
MAX_HALVINGS = 20

Pixel = Annotated[int, Query(ge=0, lt=2**31)]


def create_app(catalog: Catalog, pictures: Pictures, models: Sequence[str | Path] = ()) -> FastAPI:
    """The web application for one store. `models` are the runs whose scores it can overlay."""
    overlays = Overlays(catalog, models)
    neighbours = Neighbours(catalog)
    files = page_files()
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None, redirect_slashes=False, telemetry=NO_TELEMETRY)

    @app.exception_handler(SlidewiseError)
    def refuse(_: Request, error: SlidewiseError) -> Response:
        return as_json({"problem": str(error)}, 404 if isinstance(error, UnknownError) else 409)

    @app.get("/api/store")
    def store() -> Response:
        name = as_utf8(catalog.store.root.name)
        return as_json({"name": name, "encoder": catalog.encoder, "models": overlays.models, "ids": catalog.scan()})

    @app.get("/api/status")
    def status() -> Response:
        rows = (
            (r.id, r.status, r.tiles, catalog.patient(r), r.reason or "; ".join(r.doubts)) for r in catalog.status()
        )
        return as_json([(as_utf8(slide_id), *rest) for slide_id, *rest in rows])

    @app.get("/api/slide")
    def slide(slide: str) -> Response:
        entry = catalog.entry(slide)
        return as_json(describe_slide(entry, pictures) | {"patient": catalog.patient(entry.record)})

    @app.get("/api/square")
    def square(
        slide: str, version: str, halvings: Annotated[int, Query(ge=0, le=MAX_HALVINGS)], column: Pixel, row: Pixel
    ) -> Response:
        return as_jpeg(pictures.square(catalog.entry(slide, version), halvings, column, row))

    @app.get("/api/thumbnail")
    def thumbnail(slide: str, x: Pixel, y: Pixel, version: str | None = None) -> Response:
        return as_jpeg(pictures.thumbnail(catalog.entry(slide, version), x, y))

    @app.get("/api/coords")
    def coords(slide: str, version: str) -> Response:
        return as_numbers(Values(catalog.entry(slide, version).coords, {}))

    @app.get("/api/components")
    def components(slide: str, version: str) -> Response:
        return as_numbers(overlays.components(catalog.entry(slide, version)))

    @app.get("/api/similarity")
    def similarity(slide: str, version: str, origin: str, x: Pixel, y: Pixel) -> Response:
        return as_numbers(overlays.similarity(catalog.entry(slide, version), catalog.entry(origin), x, y))

    @app.get("/api/model")
    def model(slide: str, version: str, number: int) -> Response:
        return as_numbers(overlays.model(catalog.entry(slide, version), number))

    @app.get("/api/search")
    def search(slide: str, x: Pixel, y: Pixel, exclude: Exclude | None = None) -> Response:
        return as_json(neighbours.of(catalog.entry(slide), x, y, exclude))

    @app.get("/")
    @app.get("/{name}")
    async def page(name: str = "index.html") -> Response:
        if name not in files:
            raise UnknownError("There is no such page.")
        return Response(files[name], media_type=MEDIA_TYPES[Path(name).suffix])

    return app


def page_files() -> dict[str, bytes]:
    """Read once, so that no request reaches the file system through a name of its own."""
    paths = {path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in MEDIA_TYPES}
    library = Path(leaflet.BASE_DIR)
    paths |= {"leaflet.js": library / "leaflet-src.esm.js", "leaflet.css": library / "leaflet.css"}
    return {name: re.sub(rb"\n//# sourceMappingURL=.*", b"", path.read_bytes()) for name, path in paths.items()}


def describe_slide(entry: Entry, pictures: Pictures) -> dict[str, Any]:
    """Without `size` there is nothing to draw. Where the file cannot be shown, the overlays still can."""
    record = entry.record
    problem = entry.problem
    size = mpp = tile = None
    if entry.stored is not None and not problem:
        size = int(entry.attrs["level0_width"]), int(entry.attrs["level0_height"])
        mpp = entry.stored.provenance.get("slide_mpp")
        tile = entry.tile_level0
    if not problem:
        try:
            slide = pictures.sources.open(entry)
            size = slide.size
            mpp = slide.mpp
        except SlideError as error:
            problem = str(error)
    notes = [f"This slide has no tiles: {record.reason}."] if record.status == "empty" else []
    notes += [f"In doubt: {doubt}." for doubt in record.doubts]
    facts = {"id": as_utf8(record.id), "version": entry.version, "tiles": record.tiles}
    geometry = {"size": size, "mpp": mpp, "stretch": stretch(mpp), "tile": tile, "square": SQUARE_PX}
    return facts | geometry | {"problem": problem, "notes": notes}


def as_json(content: Any, status: int = 200) -> Response:
    """In ASCII, since a path or a patient's name may hold bytes that UTF-8 cannot."""
    return Response(json.dumps(content, allow_nan=False), status, media_type="application/json")


def as_jpeg(picture: Picture) -> Response:
    about = json.dumps({"progress": picture.progress, "damaged": picture.damaged})
    return Response(picture.jpeg, headers={"x-about": about}, media_type="image/jpeg")


def as_numbers(values: Values) -> Response:
    """Little-endian float32, row by row, which holds any coordinate of a slide exactly."""
    about = json.dumps({"columns": values.rows.shape[1], **values.about})
    body = np.ascontiguousarray(values.rows, "<f4").tobytes()
    return Response(body, headers={"x-about": about}, media_type="application/octet-stream")
