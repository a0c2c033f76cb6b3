"""Turn the bytes of a text file that a user saved into text."""

import math
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError

# In order of preference. Ids and symbols are no prose, so the library's own ranking takes a short Western table for
# a Baltic one, and some valid UTF-8 for Windows-1252.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def decode_text(data: bytes, path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252. `path` names the file in the message."""
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf)
    if not matches:
        raise SlidewiseError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8.")
    return str(min(matches, key=lambda match: ENCODINGS.index(match.encoding)))
