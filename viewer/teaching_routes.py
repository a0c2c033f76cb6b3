"""The routes of teaching by clicking. Each change is answered with the new state of the classes and labels."""

from typing import Annotated

from fastapi import FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from slidewise.engine.core.errors import SlidewiseError
from slidewise.viewer.catalog import Catalog
from slidewise.viewer.label_table import MAX_UPLOAD_BYTES
from slidewise.viewer.responses import as_json, as_numbers
from slidewise.viewer.teaching import Teaching

DOWNLOAD = {"content-disposition": 'attachment; filename="clicked-labels.csv"'}

Pixel = Annotated[int, Query(ge=0, lt=2**31)]


def add_teaching_routes(app: FastAPI, catalog: Catalog, teaching: Teaching) -> None:
    """Add them to `app`."""

    @app.get("/api/teaching")
    def state() -> Response:
        return as_json(teaching.state())

    @app.post("/api/prepare-teaching")
    def prepare() -> Response:
        teaching.prepare()
        return state()

    @app.post("/api/add-class")
    def add_class(name: str = "") -> Response:
        teaching.add_class(name)
        return state()

    @app.post("/api/rename-class")
    def rename_class(old: str, new: str = "") -> Response:
        teaching.rename_class(old, new)
        return state()

    @app.post("/api/remove-class")
    def remove_class(name: str, saved: int | None = None) -> Response:
        teaching.remove_class(name, saved)
        return state()

    @app.post("/api/label")
    def label(slide: str, x: Pixel, y: Pixel, version: str | None = None, name: str | None = None) -> Response:
        teaching.label(catalog.entry(slide, version), x, y, name)
        return state()

    @app.post("/api/undo")
    def undo() -> Response:
        teaching.undo()
        return state()

    @app.post("/api/redo")
    def redo() -> Response:
        teaching.redo()
        return state()

    @app.get("/api/table")
    def download() -> Response:
        return Response(teaching.table(), headers=DOWNLOAD, media_type="text/csv")

    @app.post("/api/table")
    async def upload(request: Request, name: str, replace: bool = False) -> Response:
        content = bytearray()
        async for piece in request.stream():
            if len(content) <= MAX_UPLOAD_BYTES:  # the rest is dropped: a browser hears no answer until all is sent
                content += piece
        if len(content) > MAX_UPLOAD_BYTES:
            raise SlidewiseError(f"{name} is larger than {MAX_UPLOAD_BYTES:,} bytes, the limit for a table of clicks.")
        loaded = await run_in_threadpool(teaching.load_table, name, bytes(content), replace)
        return as_json(await run_in_threadpool(teaching.state) | {"loaded": loaded})

    @app.get("/api/taught")
    def taught(slide: str, version: str) -> Response:
        return as_numbers(teaching.probabilities(catalog.entry(slide, version)))

    @app.get("/api/survey")
    def survey(ranked: str | None = None) -> Response:
        return as_json(teaching.survey(ranked))
