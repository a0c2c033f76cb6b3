"""The `slidewise` command. Exit status: 0 all done, 1 some inputs not done, 2 nothing could start.

Nothing slow is imported until the signals are handled, so that Ctrl-C is as quiet during start-up as after it.
"""

import gc
import os
import signal
import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typer import Typer

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
RESUMABLE_COMMANDS = {"demo", "embed", "finetune", "import", "index", "mil", "predict", "retile", "study", "train"}
REPEATED_SIGNAL_S = 1.0  # wrappers such as `timeout` deliver one signal twice
RARE_FULL_COLLECTIONS = (700, 10, 100)  # at the default of 10, importing torch and timm takes six, and a fifth longer

# By their heading in `--help`: each command's name, and its function or group in this package.
PANELS = {
    "Embed slides": {
        "demo": "embedding:demo",
        "inspect": "embedding:inspect",
        "embed": "embedding:embed",
        "retile": "embedding:retile",
        "status": "stores:status",
        "import": "stores:import_features",
        "export": "stores:export",
    },
    "Score embeddings and learn from labels": {
        "probe": "probe:app",
        "mil": "mil:mil",
        "finetune": "finetune:app",
        "predict": "predict:predict",
    },
    "Train encoders without labels": {"train": "training:train", "preview": "preview:preview", "study": "study:study"},
    "Search and view": {
        "index": "search:index",
        "search": "search:search",
        "view": "view:view",
        "relink": "view:relink",
    },
    "This installation": {"encoders": "system:encoders", "doctor": "system:doctor"},
}


def make_app(typed: str | None = None) -> "Typer":
    """The command line. If `typed` names a command, the others are left out, since loading them all is slow."""
    from pkgutil import resolve_name

    from typer import Exit, Option, Typer

    app = Typer(
        no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    every = [(panel, name, place) for panel, commands in PANELS.items() for name, place in commands.items()]
    chosen = [(panel, name, place) for panel, name, place in every if name == typed]
    for panel, name, place in chosen or every:
        group = command = resolve_name(f"slidewise.cli.{place}")
        if not isinstance(command, Typer):  # Typer lists groups last; a nameless one keeps its command in place
            group = Typer()
            group.command(name, rich_help_panel=panel)(command)
        app.add_typer(group, rich_help_panel=panel)

    def show_version(asked: bool) -> None:
        if asked:
            from importlib.metadata import version

            print(f"slidewise {version('slidewise')}")
            raise Exit

    @app.callback()
    def slidewise(
        _: bool = Option(False, "--version", callback=show_version, is_eager=True, help="Show the version."),
    ) -> None:
        """Fast, checked embeddings of whole-slide images. For research, not for diagnosis.

        Example: slidewise demo --out demo/
        """

    return app


def first_word() -> str | None:
    """The first word after `slidewise`, which is usually a command's name."""
    return sys.argv[1] if len(sys.argv) > 1 else None


def run_commands() -> None:
    """Run the command that was typed, and turn a user's mistake into a message."""
    from slidewise.engine.core.allocator import allow_memory_recycling
    from slidewise.engine.core.errors import SlidewiseError, StoppedError
    from slidewise.engine.core.settings import keep_libraries_to_quota

    keep_libraries_to_quota()
    allow_memory_recycling()  # this process is ours
    try:
        make_app(first_word())()
    except SlidewiseError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, StoppedError) else 2)


class Signalled(BaseException):
    """Unwinds like KeyboardInterrupt, so that workers are stopped and temporary files removed."""


class StopSignals:
    """The first signal unwinds the command; a later one ends the process at once."""

    number = 0  # of the first signal, once it has come
    since = 0.0

    def handle(self, number: int, _: object) -> None:
        if not self.number:
            self.number = number
            self.since = time.monotonic()
            raise Signalled
        if time.monotonic() - self.since > REPEATED_SIGNAL_S:
            os._exit(128 + number)

    def raise_again(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised inside a finaliser, and any import may run one."""
        if unraisable.exc_type is not Signalled:
            return sys.__unraisablehook__(unraisable)
        number = self.number
        self.number = 0
        signal.signal(signal.SIGALRM, lambda _, frame: self.handle(number, frame))
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        return None


def main() -> None:
    """The entry point, which stops cleanly on Ctrl-C or SIGTERM."""
    gc.set_threshold(*RARE_FULL_COLLECTIONS)
    signals = StopSignals()
    sys.unraisablehook = signals.raise_again
    try:
        try:
            for number in STOP_SIGNALS:
                signal.signal(number, signals.handle)
            run_commands()
        finally:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            gc.freeze()  # or Python would spend a second taking torch apart as it exits
    except BaseException:  # an interrupted import may turn the signal into an error of its own
        if not signals.number:
            raise
        message = "Stopped."
        if first_word() in RESUMABLE_COMMANDS:
            message += " Finished work is kept; the same command goes on from there."
        print(message, file=sys.stderr)
        sys.exit(128 + signals.number)
