"""How every command tells its caller of progress, notes and warnings."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Self

log = logging.getLogger("slidewise")
log.addHandler(logging.NullHandler())  # nothing is printed unless the caller sets up logging


class Notice(str):
    """A warning's text, with a code such as `out-of-focus` by which programs recognise it.

    It is a string, so it is printed, compared and stored as its text. The wording may change; the code does not.
    """

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        notice = super().__new__(cls, text)
        notice.code = code
        return notice

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.code, str(self)


def code_of(warning: str) -> str:
    """A warning's code. Plain text, such as a warning stored without one, has the code `other`."""
    return warning.code if isinstance(warning, Notice) else "other"


class Observer:
    """Hears what a command is doing. Override what you want to hear of.

    Notes and warnings otherwise go to the `slidewise` logger. A warning's log record has a `code` attribute.
    """

    def note(self, message: str) -> None:
        """Something was found, chosen or passed over."""
        log.info("%s", message)

    def warn(self, warning: str) -> None:
        """The command goes on, but its result may mislead. `code_of(warning)` says of which kind the warning is."""
        if type(self).note is Observer.note:
            log.warning("%s", warning, extra={"code": code_of(warning)})
        else:
            self.note(warning)

    def progress(self, tiles: int, slides: int, total_slides: int, fraction: float) -> None:
        """Slides are being read. `fraction` estimates the share of the work that is done, and may fall as well."""

    def settled(self, record: Any) -> None:
        """A slide has been embedded, found empty or refused. `record` is its `Record` in the store."""

    def stepped(self, done: int, steps: int, latest: Mapping[str, float] | None) -> None:
        """A training step or epoch has ended. `latest` holds the last logged values, such as `loss`."""


class NoteObserver(Observer):
    """Passes every note and warning to one function, such as `print`."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show

    def note(self, message: str) -> None:
        self._show(message)


def as_observer(given: Observer | Callable[[str], None] | None) -> Observer:
    """The observer that a public function was given. A function hears notes and warnings, and None logs them."""
    if isinstance(given, Observer):
        return given
    return Observer() if given is None else NoteObserver(given)
