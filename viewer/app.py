"""The routes. Each is a line or two that turns a request into a call; `guard.py` has already checked the token."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from xstatic.pkg import leaflet

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Observer, as_observer
from slidewise.engine.core.text import as_utf8
from slidewise.probes.cohort.table import MAX_CLASSES
from slidewise.probes.report.palette import class_colours
from slidewise.probes.search.settings import Exclude
from slidewise.viewer.catalog import Catalog, Entry, UnknownError
from slidewise.viewer.journal import FILE_NAME
from slidewise.viewer.layers import Layers
from slidewise.viewer.models import Models
from slidewise.viewer.neighbours import Neighbours
from slidewise.viewer.overlays import Overlays, Values, tile_quality
from slidewise.viewer.pictures import SQUARE_PX, Pictures, stretch
from slidewise.viewer.responses import as_jpeg, as_json, as_numbers
from slidewise.viewer.slide_labels import slide_labels
from slidewise.viewer.teaching import Teaching
from slidewise.viewer.teaching_routes import Pixel, add_teaching_routes

# FastAPI reports requests, with their addresses, to any OpenTelemetry provider that the process or its environment
# sets up. Releases from before that feature ignore this argument.
NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
MAX_HALVINGS = 20


def create_app(
    catalog: Catalog,
    pictures: Pictures,
    runs: Sequence[str | Path] = (),
    layer_folders: Sequence[str | Path] = (),
    annotation_folder: str | Path | None = None,
    journal: str | Path | None = None,
    observer: Observer | None = None,
) -> FastAPI:
    """The web application for the slides of `catalog`, which `pictures` draws. `serve` explains the other arguments."""
    observer = as_observer(observer)
    overlays = Overlays(catalog)
    models = Models(catalog, runs)
    layers = Layers(catalog, layer_folders)
    labels = slide_labels(catalog, models.by_name.values(), observer)
    neighbours = Neighbours(catalog)
    teaching = Teaching(catalog, user_path(journal or catalog.store.root / FILE_NAME).absolute())
    files = page_files()
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None, redirect_slashes=False, telemetry=NO_TELEMETRY)
    add_teaching_routes(app, catalog, teaching)

    @app.exception_handler(SlidewiseError)
    def refuse(_: Request, error: SlidewiseError) -> Response:
        return as_json({"problem": str(error)}, 404 if isinstance(error, UnknownError) else 409)

    @app.get("/api/store")
    def store() -> Response:
        about = {
            "name": as_utf8(catalog.store.root.name),
            "encoder": catalog.encoder,
            "ids": catalog.scan(),
            "models": models.descriptions,
            "layers": layers.descriptions,
            "hasAnnotations": annotation_folder is not None,
            "palette": class_colours(MAX_CLASSES).tolist(),
        }
        return as_json(about)

    @app.get("/api/status")
    def status() -> Response:
        rows = []
        for record in catalog.status():
            note = record.reason or "; ".join(record.doubts)
            label = ", ".join(labels.get(record.id, {}).values())
            rows.append((as_utf8(record.id), record.status, record.tiles, catalog.patient(record), note, label))
        return as_json(rows)

    @app.get("/api/slide")
    def slide(slide: str) -> Response:
        entry = catalog.entry(slide)
        from_tables = {"patient": catalog.patient(entry.record), "labels": labels.get(entry.record.id, {})}
        return as_json(describe_slide(entry, pictures) | from_tables)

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

    @app.get("/api/quality")
    def quality(slide: str, version: str) -> Response:
        return as_numbers(tile_quality(catalog.entry(slide, version)))

    @app.get("/api/components")
    def components(slide: str, version: str) -> Response:
        return as_numbers(overlays.components(catalog.entry(slide, version)))

    @app.get("/api/similarity")
    def similarity(slide: str, version: str, origin: str, x: Pixel, y: Pixel) -> Response:
        return as_numbers(overlays.similarity(catalog.entry(slide, version), catalog.entry(origin), x, y))

    @app.get("/api/model")
    def model(slide: str, version: str, name: str) -> Response:
        return as_numbers(models.scores(catalog.entry(slide, version), name))

    @app.get("/api/predictions")
    def predictions(slide: str, version: str) -> Response:
        return as_json(models.predictions(catalog.entry(slide, version)))

    @app.get("/api/layer")
    def layer(slide: str, version: str, name: str) -> Response:
        return as_numbers(layers.scores(catalog.entry(slide, version), name))

    @app.get("/api/search")
    def search(slide: str, x: Pixel, y: Pixel, exclude: Exclude | None = None) -> Response:
        entry = catalog.entry(slide)
        return as_json(neighbours.of(entry, x, y, exclude) | {"version": entry.version})

    if annotation_folder is not None:
        from slidewise.viewer.annotations import SlideAnnotations  # it imports torch

        annotations = SlideAnnotations(catalog, annotation_folder, models.tile_classes, observer)

        @app.get("/api/annotations")
        def outlines(slide: str, version: str) -> Response:
            return as_json(annotations.outlines(catalog.entry(slide, version), pictures))

    @app.get("/")
    @app.get("/{name}")
    async def page(name: str = "index.html") -> Response:
        if name not in files:
            raise UnknownError("There is no such page.")
        return Response(files[name], media_type=MEDIA_TYPES[Path(name).suffix])

    return app


def page_files() -> dict[str, bytes]:
    """The page's files by name. They are read once, so that no request reaches the file system by a name of its own."""
    paths = {path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in MEDIA_TYPES}
    library = Path(leaflet.BASE_DIR)
    paths |= {"leaflet.js": library / "leaflet-src.esm.js", "leaflet.css": library / "leaflet.css"}
    return {name: re.sub(rb"\n//# sourceMappingURL=.*", b"", path.read_bytes()) for name, path in paths.items()}


def describe_slide(entry: Entry, pictures: Pictures) -> dict[str, Any]:
    """What the page needs to open a slide. If the file cannot be shown, there may still be a `size` for overlays."""
    record = entry.record
    problem = entry.problem
    size = None
    mpp = None
    tile = None
    if entry.stored is not None and not problem:
        size = entry.size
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
