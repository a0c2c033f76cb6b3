"""The three kinds of answer that the page reads: JSON, pictures and tables of numbers."""

import json
from typing import Any

import numpy as np
from fastapi import Response

from slidewise.viewer.overlays import Values
from slidewise.viewer.rendering import Picture


def as_json(content: Any, status: int = 200) -> Response:
    """JSON in ASCII, since a path or a patient's name may hold bytes that UTF-8 cannot."""
    return Response(json.dumps(content, allow_nan=False), status, media_type="application/json")


def as_jpeg(picture: Picture) -> Response:
    """A picture, with a header that says how far it is drawn."""
    about = json.dumps({"progress": picture.progress, "damaged": picture.damaged})
    return Response(picture.jpeg, headers={"x-about": about}, media_type="image/jpeg")


def as_numbers(values: Values) -> Response:
    """Little-endian float32, row by row, which holds any coordinate of a slide exactly."""
    about = json.dumps({"columns": values.rows.shape[1], **values.about})
    body = np.ascontiguousarray(values.rows, "<f4").tobytes()
    return Response(body, headers={"x-about": about}, media_type="application/octet-stream")
