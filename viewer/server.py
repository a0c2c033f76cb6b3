"""Listen on loopback, in a thread of its own."""

import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any

import uvicorn

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.core.progress import Observer, as_observer
from slidewise.engine.core.threads import in_background
from slidewise.engine.core.validation import check_range
from slidewise.engine.store.notices import summarise
from slidewise.engine.store.store import Store, as_store
from slidewise.probes.cohort.label_tables import Tables
from slidewise.probes.cohort.settings import TableOptions
from slidewise.viewer.app import create_app
from slidewise.viewer.catalog import Catalog
from slidewise.viewer.guard import Guard
from slidewise.viewer.pictures import Pictures

HOST = "127.0.0.1"


@contextmanager
def serve(
    store: Store | str | Path,
    encoder: str | None = None,
    models: Sequence[str | Path] = (),
    port: int | None = None,
    *,
    labels: Tables = (),
    layers: Sequence[str | Path] = (),
    annotations: str | Path | None = None,
    journal: str | Path | None = None,
    observer: Observer | None = None,
    slide_warnings: bool = False,
    **table_options: Any,
) -> Iterator[str]:
    """Show a store in the browser until the `with` block ends. It gives the address, which holds the access token.

    Args:
        store: The store, or its folder.
        encoder: The name of the features to show, where the store has several encoders.
        models: Folders of linear probes or MIL runs, whose classes or attention can be overlaid.
        port: The port on 127.0.0.1. By default, any free one.
        labels: Tables that give the slides' labels and patients, such as those used in training.
        layers: Folders of your own scores for each tile, which can be overlaid.
        annotations: A folder with an annotation file for each slide, whose outlines are drawn.
        journal: The `.jsonl` file that keeps the labels you click. By default, `clicked-labels.jsonl` in the store.
        observer: Hears which columns were read, and which slides have no patient.
        slide_warnings: Whether the observer also hears the slides' own warnings, such as that one is out of focus.
            They come from another thread, once every slide's status has been read.
        **table_options: The fields of `TableOptions`, such as `patient_column` or `patient_pattern`.
    """
    check_range("port", port, 0, 65535)
    catalog = Catalog(as_store(store), encoder, labels, TableOptions(**table_options))
    if catalog.patients:
        catalog.patients.report(as_observer(observer))
    token = secrets.token_hex(16)
    pictures = Pictures(catalog.store)
    config = uvicorn.Config(
        Guard(create_app(catalog, pictures, models, layers, annotations, journal, observer), token),
        access_log=False,  # it would hold the token and slides' names
        log_config=None,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
    )
    server = uvicorn.Server(config)
    with listen(port or 0) as listener:
        pictures.start()
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        address = f"http://{HOST}:{listener.getsockname()[1]}/{token}/"
        thread.start()
        if slide_warnings:
            in_background(partial(warn_of_slides, catalog, as_observer(observer)))
        try:
            yield address
        finally:
            server.should_exit = True
            pictures.close()  # first, or a request for a slide that hangs would keep the server from ending
            thread.join()


def warn_of_slides(catalog: Catalog, observer: Observer) -> None:
    """The page asks for the same statuses, so the two share one reading of the store."""
    for warning in summarise(catalog.status()):
        observer.warn(warning)


def listen(port: int) -> socket.socket:
    """A socket that listens on this port of 127.0.0.1, or with 0 on any free one."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        why = cause(error).partition(" (")[0]
        raise SlidewiseError(f"Cannot listen on port {port}: {why}. Leave out --port to take a free one.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small answer waits 40 ms
    return listener
