"""Turn the bytes of a text file that a user saved into text."""

from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError

# Left to choose among all code pages, the library takes a short Western table for a Baltic or an Urdu one.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def decode_text(data: bytes, path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252. `path` names the file in the message."""
    from charset_normalizer import from_bytes

    match = from_bytes(data, cp_isolation=ENCODINGS).best()
    if match is None:
        raise SlidewiseError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8.")
    return str(match)
