"""An encoder that Slidewise trained: plain timm tensors, with their preprocessing and history in the header."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from safetensors import SafetensorError, safe_open

from slidewise.engine.core.atomic import atomic_file
from slidewise.engine.core.errors import SlidewiseError, check_format
from slidewise.engine.encoders.presets import Preset
from slidewise.engine.inputs.patients import patient_key

if TYPE_CHECKING:
    from torch import nn

FORMAT_VERSION = 1
HEADER_KEY = "slidewise_snapshot"
OVERRIDDEN = ("size", "interpolation", "options", "pooling")  # by a snapshot, as are the mean and std
MARK_DIGITS = 16  # a "mark" is the first so many digits of a slide's or patch's fingerprint
MAX_MARKS = 5_000_000  # a safetensors header holds 100 MB
PATIENTS = "patients.json"  # beside the snapshots, so that sharing the weights shares no patient id


@dataclass(frozen=True)
class Seen:
    """What an encoder was trained on, so that no evaluation passes it off as new data."""

    marks: frozenset[str] = field(default=frozenset(), repr=False)
    patients: frozenset[str] = field(default=frozenset(), repr=False)

    def __or__(self, other: Self) -> "Seen":
        return Seen(self.marks | other.marks, self.patients | other.patients)

    def holds(self, fingerprint: str, patient: str | None = None) -> bool:
        """Whether training saw the file with this fingerprint, or any slide of this patient."""
        if fingerprint[:MARK_DIGITS] in self.marks:
            return True
        return patient is not None and patient_key(patient) in self._patient_keys

    @cached_property
    def _patient_keys(self) -> frozenset[str]:
        return frozenset(map(patient_key, self.patients))

    @property
    def text(self) -> str:
        """The marks as a header stores them: sorted, and joined without a separator."""
        return "".join(sorted(self.marks))


def marks_in(text: str) -> frozenset[str]:
    """The reverse of `Seen.text`."""
    return frozenset(text[start : start + MARK_DIGITS] for start in range(0, len(text), MARK_DIGITS))


def write_snapshot(path: Path, backbone: "nn.Module", preset: Preset, seen: Seen, **facts: Any) -> None:
    """Save an encoder so that `NAME@FILE` loads it with the preprocessing that it was trained with.

    Args:
        path: The safetensors file to write. The patients' ids go into a file of their own beside it.
        backbone: The timm network, without any pooling of the preset's.
        preset: Its architecture and preprocessing.
        seen: What it was trained on.
        facts: More plain values for the header, such as the method and the epoch.
    """
    from safetensors.torch import save  # the probes read only headers, and need no torch

    about = {"format_version": FORMAT_VERSION, "preset": asdict(preset), **facts, "seen": seen.text}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in backbone.state_dict().items()}
    if seen.patients:  # epoch 0 has seen less than the others
        lists = _patient_lists(path) | {_digest(seen.text): sorted(seen.patients)}
        with atomic_file(path.with_name(PATIENTS)) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, "patients": lists}).encode())
    with atomic_file(path) as file:
        file.write(save(tensors, {HEADER_KEY: json.dumps(about)}))


def follow_snapshot(path: Path, preset: Preset) -> tuple[Preset, Seen]:
    """`preset` with the preprocessing and scale of the snapshot at `path`, and what that snapshot was trained on.

    For any other file of weights, the preset is unchanged and nothing is known to have been seen.
    """
    header = _header(path)
    if header is None:
        return preset, Seen()
    try:
        about = json.loads(header)
        check_format(path, about["format_version"], FORMAT_VERSION)
        stored = about["preset"]
        text = about["seen"]
        untagged = {name.partition(".")[0] for name in (stored["architecture"], preset.architecture)}
        if stored.get("layout") == preset.layout == "transformers" and stored["name"] == preset.name:
            # It was built as its repository's configuration says, which the preset's row only mirrors.
            preset = replace(preset, architecture=stored["architecture"], variant=stored["variant"])
        elif len(untagged) > 1 or stored["variant"] != preset.variant:
            raise SlidewiseError(f"{path} is a snapshot of {stored['name']}, another network than {preset.name}.")
        facts: dict[str, Any] = {key: stored[key] for key in OVERRIDDEN}
        facts.update(mean=tuple(stored["mean"]), std=tuple(stored["std"]))
        scale = about.get("trained_at") or _scale_of_run(path)
        facts.update({"mpp": float(scale["mpp"]), "tile": int(scale["tile"])} if scale else {"mpp": None})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SlidewiseError(f"The header of the snapshot {path} is damaged.") from error
    patients = frozenset(_patient_lists(path).get(_digest(text), ()))
    return replace(preset, **facts, width=0, positions=""), Seen(marks_in(text), patients)


def patients_seen(path: Path) -> frozenset[str]:
    """The patients that a snapshot was trained on. It is empty unless `path` is a snapshot with its list beside it."""
    with suppress(OSError, AttributeError, KeyError, TypeError, ValueError):
        lists = _patient_lists(path)
        if lists:
            about = json.loads(_header(path) or "")
            return frozenset(lists[_digest(about["seen"])])
    return frozenset()


def _scale_of_run(snapshot: Path) -> dict[str, Any] | None:
    """An early snapshot does not record the scale that it was trained at, but its run's folder does."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        if snapshot.resolve().parent.name == "snapshots":
            settings = json.loads(snapshot.resolve().parent.with_name("run.json").read_bytes())["settings"]
            return {"mpp": settings["mpp"], "tile": settings["tile"]}
    return None


def _header(path: Path) -> str | None:
    with suppress(SafetensorError), safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get(HEADER_KEY)
    return None


def _patient_lists(snapshot: Path) -> dict[str, list[str]]:
    """The patients of each snapshot in this folder, keyed by a digest of its marks."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        return {**json.loads(snapshot.with_name(PATIENTS).read_bytes())["patients"]}
    return {}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
