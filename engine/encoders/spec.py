"""Parse `NAME` or `NAME@WEIGHTS`, without importing torch or timm."""

import difflib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.presets import PRESETS

TIMM = "timm:"


@dataclass(frozen=True)
class HubWeights:
    """A repository on the Hugging Face hub, and the file in it where that is not the usual one."""

    repo: str
    file: str = ""


@dataclass(frozen=True)
class Spec:
    """A preset's name or `timm:ANY_NAME`, and its weights: None for the default ones."""

    name: str
    weights: Path | HubWeights | Literal["random"] | None = None


def parse_spec(text: str) -> Spec:
    """Parse what `--encoder` was given. It is split at its first `@`, so that a file's path may hold more."""
    name, separator, weights = text.partition("@")
    if name not in PRESETS and not re.fullmatch(rf"{TIMM}\w[\w.-]*", name):
        raise SlidewiseError(
            f"Unknown encoder '{name}'.{suggest(name, PRESETS)} `slidewise encoders` lists the presets; "
            "other models are timm:NAME, and other weights NAME@FILE or NAME@hf:OWNER/REPO."
        )
    if not separator:
        return Spec(name)
    if not weights:
        raise SlidewiseError(f"'{text}' names no weights: after the @ give a file, hf:OWNER/REPO or random.")
    if weights == "random":
        return Spec(name, "random")
    if not weights.startswith("hf:"):
        return Spec(name, Path(os.path.expanduser(weights)))  # noqa: PTH111 - pathlib raises for a file named ~old.pt
    match = re.fullmatch(r"hf:([\w.-]+/[\w.-]+)(?:/(.+))?", weights)
    if match:
        return Spec(name, HubWeights(match[1], match[2] or ""))
    raise SlidewiseError(f"'{weights}' is not a hub repository: write hf:OWNER/REPO or hf:OWNER/REPO/FILE.")


def absolute_spec(text: str) -> str:
    """The same spec, in a form that holds in any working folder."""
    spec = parse_spec(text)
    return f"{spec.name}@{spec.weights.absolute()}" if isinstance(spec.weights, Path) else text


def stored_spec(folder: str, weights_hash: str, recorded: Iterable[str | None], weights: str | Path | None) -> str:
    """What --encoder would have to say to make a store's `folder` again. The caller checks the weights' hash.

    Args:
        folder: The encoder's folder in the store.
        weights_hash: The hash that its feature files record.
        recorded: The specs that its feature files record. Early stores have none.
        weights: Where the file of weights is now, if the user has said.
    """
    label = folder.removesuffix(f"-{weights_hash[:8]}")
    name = re.sub("^timm-", TIMM, label.removesuffix("-random"))
    if weights is not None:
        return f"{name}@{weights}"
    moved = None
    for spec in filter(None, recorded):
        file = parse_spec(spec).weights
        if not isinstance(file, Path) or os.path.isfile(file):  # noqa: PTH113
            return spec
        moved = file
    if moved:
        raise SlidewiseError(f"The weights of {folder} were in {moved}. Say where they are now: --weights FILE.")
    if label != folder and not label.endswith("-random"):
        raise SlidewiseError(f"Nothing records where the weights of {folder} are: give --weights FILE.")
    return name if label == folder else f"{name}@random"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest known names; empty if none is close."""
    matches = difflib.get_close_matches(name.lower(), list(known))
    return f" Did you mean {' or '.join(matches)}?" if matches else ""
