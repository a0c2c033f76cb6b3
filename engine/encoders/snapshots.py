"""An encoder that Slidewise trained: plain timm tensors, with their preprocessing and history in the header."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from slidewise.engine.core.atomic import atomic_file
from slidewise.engine.core.errors import SlidewiseError, check_format
from slidewise.engine.encoders.presets import Preset

FORMAT_VERSION, HEADER_KEY = 1, "slidewise_snapshot"
FOLLOWED = ("size", "interpolation", "options", "pooling")
MARK_DIGITS = 16
MAX_MARKS = 5_000_000  # a safetensors header holds 100 MB
PATIENTS = "patients.json"  # beside the snapshots, so that sharing the weights shares no patient id


@dataclass(frozen=True)
class Seen:
    """What an encoder was trained on, so that no evaluation passes it off as new data."""

    marks: frozenset[str] = field(default=frozenset(), repr=False)  # how each slide's or patch's fingerprint starts
    patients: frozenset[str] = field(default=frozenset(), repr=False)

    def __or__(self, other: Self) -> "Seen":
        return Seen(self.marks | other.marks, self.patients | other.patients)

    def holds(self, fingerprint: str, patient: str | None = None) -> bool:
        return fingerprint[:MARK_DIGITS] in self.marks or patient in self.patients

    @property
    def text(self) -> str:
        return "".join(sorted(self.marks))


def marks_in(text: str) -> frozenset[str]:
    """The reverse of `Seen.text`."""
    return frozenset(text[start : start + MARK_DIGITS] for start in range(0, len(text), MARK_DIGITS))


def write_snapshot(path: Path, backbone: nn.Module, preset: Preset, seen: Seen, **facts: Any) -> None:
    about = {"format_version": FORMAT_VERSION, "preset": asdict(preset), **facts, "seen": seen.text}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in backbone.state_dict().items()}
    if seen.patients:  # epoch 0 has seen less than the others
        lists = _patient_lists(path) | {_digest(seen.text): sorted(seen.patients)}
        with atomic_file(path.with_name(PATIENTS)) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, "patients": lists}).encode())
    with atomic_file(path) as file:
        file.write(save(tensors, {HEADER_KEY: json.dumps(about)}))


def follow_snapshot(path: Path, preset: Preset) -> tuple[Preset, Seen]:
    """The row as the file amends it. Any other file of weights leaves it as it is."""
    if (header := _header(path)) is None:
        return preset, Seen()
    try:
        about = json.loads(header)
        check_format(path, about["format_version"], FORMAT_VERSION)
        stored, text = about["preset"], about["seen"]
        untagged = {name.partition(".")[0] for name in (stored["architecture"], preset.architecture)}
        if len(untagged) > 1 or stored["variant"] != preset.variant:
            raise SlidewiseError(f"{path} is a snapshot of {stored['name']}, another network than {preset.name}.")
        facts: dict[str, Any] = {key: stored[key] for key in FOLLOWED}
        facts.update(mean=tuple(stored["mean"]), std=tuple(stored["std"]))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SlidewiseError(f"The header of the snapshot {path} is damaged.") from error
    patients = frozenset(_patient_lists(path).get(_digest(text), ()))
    return replace(preset, **facts, width=0), Seen(marks_in(text), patients)


def patients_seen(path: Path) -> frozenset[str]:
    """None, unless `path` is a snapshot with its list beside it."""
    with suppress(OSError, AttributeError, KeyError, TypeError, ValueError):
        if lists := _patient_lists(path):
            return frozenset(lists[_digest(json.loads(_header(path) or "")["seen"])])
    return frozenset()


def _header(path: Path) -> str | None:
    with suppress(SafetensorError), safe_open(path, "pt") as file:
        return (file.metadata() or {}).get(HEADER_KEY)
    return None


def _patient_lists(snapshot: Path) -> dict[str, list[str]]:
    """By the digest of what a snapshot of this folder saw."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        return {**json.loads(snapshot.with_name(PATIENTS).read_bytes())["patients"]}
    return {}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
