"""The `slidewise` command. Exit status: 0 all done, 1 some inputs not done, 2 nothing could start."""

import signal
import sys
from importlib.metadata import version
from typing import Annotated

from typer import Exit, Option, Typer

from slidewise.cli import embedding, stores, system
from slidewise.engine.errors import SlidewiseError, StoppedError

app = Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
for command in (
    embedding.demo,
    embedding.inspect,
    embedding.embed,
    stores.status,
    stores.export,
    system.encoders,
    system.doctor,
):
    app.command()(command)


def show_version(asked: bool) -> None:
    if asked:
        print(f"slidewise {version('slidewise')}")
        raise Exit


@app.callback()
def slidewise(
    _: Annotated[bool, Option("--version", callback=show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Fast, checked embeddings of whole-slide images. For research, not for diagnosis."""


class Signalled(BaseException):
    """Unwinds like KeyboardInterrupt, so that workers are stopped and temporary files removed."""


def stop(number: int, _: object) -> None:
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_DFL)  # a second one ends the process at once
    raise Signalled(number)


def main() -> None:
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, stop)
    try:
        app()
    except SlidewiseError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, StoppedError) else 2)
    except Signalled as signalled:
        print("Stopped. Finished work is kept; the same command goes on from there.", file=sys.stderr)
        sys.exit(128 + signalled.args[0])
