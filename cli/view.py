"""The command that shows a store in a browser: view."""

from pathlib import Path
from threading import Event
from typing import Annotated

from typer import Option

from slidewise import viewer
from slidewise.cli import options
from slidewise.cli.settings_options import expand_settings
from slidewise.cli.tables import PatientTables
from slidewise.probes.cohort.settings import TableOptions


@expand_settings
def view(
    store: options.StorePath,
    table: TableOptions,
    encoder: options.StoredEncoder = None,
    model: Annotated[
        list[Path] | None,
        Option(metavar="RUN", help="Overlay the scores of this linear probe or MIL run. Repeat it for several."),
    ] = None,
    port: Annotated[int | None, Option(help="The port to listen on, at 127.0.0.1.", show_default="a free one")] = None,
    labels: PatientTables = None,
) -> None:
    """Browse the slides and their features, and search by clicking, in a page that only this machine can open.

    Example: slidewise view store/ --model probe/
    """
    from slidewise.cli.display import Display, warn
    from slidewise.engine.store.store import Store

    served = viewer.serve(
        store, encoder, model or (), port, labels=labels or (), observer=Display(), **table.table_options()
    )
    with served as address:
        print(f"Open {address}\nKeep the address to yourself: it is the key to the slides. Ctrl-C stops.", flush=True)
        warn(*Store(store).warnings())  # after the address, since this reads every record
        Event().wait()


COMMANDS = (view,)
