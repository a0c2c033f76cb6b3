"""Parse `NAME` or `NAME@WEIGHTS`, without importing torch or timm."""

import difflib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from slidewise.engine.core.errors import SlidewiseError, needs_encoder
from slidewise.engine.core.settings import UNKNOWN_WEIGHTS
from slidewise.engine.encoders.presets import PRESETS
from slidewise.engine.encoders.user_code import OBJECT, PY, PY_NAME, locate

TIMM = "timm:"
HF = "hf:"
HF_CODE = "hf-code:"  # the same, and the user allows the repository's own code to run
HUB_NAME = r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?"  # OWNER/REPO[:REVISION]
FOLDER_STARTS = ("/", ".", "~")


@dataclass(frozen=True)
class HubWeights:
    """A repository on the Hugging Face hub, with the file and the revision where those are not the usual ones."""

    repo: str
    file: str = ""
    revision: str = ""


@dataclass(frozen=True)
class Spec:
    """The name of a network, and its weights: None for its own."""

    name: str
    weights: Path | HubWeights | Literal["random"] | None = None

    @property
    def repository(self) -> HubWeights | Path | None:
        """What an `hf:` name points to: a repository on the hub, or a folder with a copy of one."""
        if not self.name.startswith((HF, HF_CODE)):
            return None
        place = self.name.partition(":")[2]
        if place.startswith(FOLDER_STARTS):
            return _expanded(place)
        repo, _, revision = place.partition(":")
        return HubWeights(repo, revision=revision)

    @property
    def runs_code(self) -> bool:
        """Whether loading it runs code that is neither Slidewise's nor a library's."""
        return self.name.startswith((PY, HF_CODE, OBJECT))


def parse_spec(text: str) -> Spec:
    """Parse what `--encoder` was given. It is split at the `@` after the name, so that a path may hold more."""
    if not isinstance(text, str):
        raise SlidewiseError(f"Only `embed` takes a {type(text).__name__} as its encoder. Give py:MODULE:FUNCTION.")
    name = _name_in(text)
    if name == text:
        return Spec(name)
    weights = text[len(name) + 1 :]
    if not weights:
        raise SlidewiseError(f"'{text}' names no weights: after the @ give a file, hf:OWNER/REPO or random.")
    if weights == "random":
        return Spec(name, "random")
    if not weights.startswith(HF):
        return Spec(name, _expanded(weights))
    match = re.fullmatch(rf"{HF}{HUB_NAME}(?:/(.+))?", weights)
    if match:
        return Spec(name, HubWeights(match[1], match[3] or "", match[2] or ""))
    raise SlidewiseError(
        f"'{weights}' is not a hub repository: write hf:OWNER/REPO, hf:OWNER/REPO:REVISION or hf:OWNER/REPO/FILE."
    )


def split_part(path: Path) -> tuple[Path, str]:
    """Split `FILE#PART`, which chooses one of a checkpoint's networks. A file's own name may hold a `#` too."""
    name, separator, part = path.name.rpartition("#")
    if not separator or not name or os.path.lexists(path):
        return path, ""
    return path.with_name(name), part


def weights_file(text: str) -> Path | None:
    """The path after a spec's `@`, if it has one. A spec that this version cannot read has none."""
    with suppress(SlidewiseError):
        weights = parse_spec(text).weights
        if isinstance(weights, Path):
            return split_part(weights)[0]
    return None


def absolute_spec(text: str) -> str:
    """The same spec, in a form that holds in any working folder."""
    spec = parse_spec(text)
    name = spec.name
    if name.startswith(OBJECT):
        return text
    if name.startswith(PY):
        name = locate(name)
    elif isinstance(spec.repository, Path):
        name = f"{name.partition(':')[0]}:{spec.repository.absolute()}"
    if isinstance(spec.weights, Path):
        return f"{name}@{spec.weights.absolute()}"
    return name + text[len(spec.name) :]


def with_commits(text: str, commits: dict[str, str]) -> str:
    """The same spec, made to name the commit of each hub repository that it read. `commits` is keyed by repository."""
    spec = parse_spec(text)
    name = spec.name
    weights = text[len(name) :]
    source = spec.weights
    if isinstance(spec.repository, HubWeights):
        repo = spec.repository.repo
        name = f"{name.partition(':')[0]}:{repo}:{commits[repo]}" if repo in commits else name
    elif source is None and commits:
        source = HubWeights(next(iter(commits)))
    if isinstance(source, HubWeights) and source.repo in commits:
        weights = f"@{HF}{source.repo}:{commits[source.repo]}/{source.file}".removesuffix("/")
    return name + weights if commits else text


def commits_in(text: str) -> dict[str, str]:
    """The revisions that a spec names, by repository."""
    spec = parse_spec(text)
    places = (place for place in (spec.repository, spec.weights) if isinstance(place, HubWeights))
    return {place.repo: place.revision for place in places if place.revision}


def stored_spec(folder: str, weights_hash: str, recorded: Iterable[str | None], weights: str | Path | None) -> str:
    """What --encoder would have to say to make a store's `folder` again. The caller checks the weights' hash.

    Stores and models are passed from hand to hand, so a spec that runs code is never taken from one.

    Args:
        folder: The encoder's folder in the store.
        weights_hash: The hash that its feature files record.
        recorded: The specs that its feature files record. Early stores have none.
        weights: Where the file of weights is now, or the whole spec, if the user has said.
    """
    if weights_hash == UNKNOWN_WEIGHTS:
        raise needs_encoder(folder)
    if weights is not None and str(weights).startswith((PY, HF_CODE)):
        return str(weights)
    label = folder.removesuffix(f"-{weights_hash[:8]}")
    name = re.sub("^timm-", TIMM, label.removesuffix("-random"))
    if Spec(name).runs_code:  # where no spec is recorded, the folder's name stands in for one
        raise CodeNotAskedForError(folder, name)
    moved = None
    for text in filter(None, recorded):
        spec = parse_spec(text)
        if spec.runs_code:
            raise CodeNotAskedForError(folder, text)
        if spec.repository is not None:
            name = spec.name
            if spec.weights is None and weights is not None:
                return _moved_repository(weights)
        if weights is not None:
            break
        place = spec.weights or spec.repository
        if not isinstance(place, Path) or os.path.exists(split_part(place)[0]):  # noqa: PTH110 - it never raises
            return text
        moved = place
    if weights is not None:
        return f"{name}@{weights}"
    if moved:
        raise SlidewiseError(f"The weights of {folder} were in {moved}. Say where they are now: --weights FILE.")
    if label != folder and not label.endswith("-random"):
        raise SlidewiseError(f"Nothing records where the weights of {folder} are: give --weights FILE.")
    return name if label == folder else f"{name}@random"


class CodeNotAskedForError(SlidewiseError):
    """A stored spec would run code that the user has not named."""

    def __init__(self, folder: str, spec: str) -> None:
        if spec.startswith(OBJECT):
            made_by = f"a {spec.removeprefix(OBJECT)} that was passed in from Python"
            advice = "Pass it again, or give py:MODULE:FUNCTION for a function that returns it"
        else:
            made_by = f"{spec}, which runs code"
            advice = "Code runs only when you name it. If you trust it, give that same text"
        super().__init__(
            f"{folder} was made by {made_by}. {advice}: as --encoder to embed, and elsewhere as --weights."
        )


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest known names; empty if none is close."""
    matches = difflib.get_close_matches(name.lower(), list(known))
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def _name_in(text: str) -> str:
    """The part of a spec before its weights."""
    name = text.partition("@")[0]
    if text.startswith(PY):
        match = re.match(rf"{PY_NAME}(?=@|$)", text)
        if not match:
            raise SlidewiseError(f"'{text}' names no function: write py:MODULE:FUNCTION, or py:FILE.py:FUNCTION.")
        return match[0]
    if text.startswith((HF, HF_CODE)):
        scheme, _, place = text.partition(":")
        if place.startswith(FOLDER_STARTS):
            ends = [len(place), *(sign.start() for sign in re.finditer("@", place))]
            folders = (place[:end] for end in ends if os.path.isdir(_expanded(place[:end])))  # noqa: PTH112
            return f"{scheme}:{next(folders, place.partition('@')[0])}"
        if not re.fullmatch(rf"{scheme}:{HUB_NAME}", name):
            raise SlidewiseError(
                f"'{name}' is not a hub repository: write {scheme}:OWNER/REPO or {scheme}:OWNER/REPO:REVISION, "
                f"or {scheme}:./FOLDER for a copy on disk."
            )
        return name
    if name not in PRESETS and not re.fullmatch(rf"({TIMM}|{OBJECT})\w[\w.-]*", name):
        hint = f" Did you mean {HF}{name}?" if re.fullmatch(HUB_NAME, name) else suggest(name, PRESETS)
        raise SlidewiseError(
            f"Unknown encoder '{name}'.{hint} `slidewise encoders` lists the presets; other models are timm:NAME, "
            "hf:OWNER/REPO or py:MODULE:FUNCTION, and other weights NAME@FILE or NAME@hf:OWNER/REPO."
        )
    return name


def _moved_repository(place: str | Path) -> str:
    return str(place) if str(place).startswith(HF) else f"{HF}{_expanded(str(place)).absolute()}"


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib raises for a file named ~old.pt
