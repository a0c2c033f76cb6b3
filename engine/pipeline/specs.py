"""Which encoders a run loads: those that the user named, at the commits that the store was made with."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.encoders.spec import TIMM, absolute_spec, commits_in, parse_spec, weights_file
from slidewise.engine.encoders.user_code import PY, PackedNetwork
from slidewise.engine.store.store import Store

if TYPE_CHECKING:
    from torch import nn

    from slidewise.engine.encoders.encoder import Encoder

EncoderChoice: TypeAlias = "str | nn.Module | Encoder"
EncoderChoices: TypeAlias = "EncoderChoice | Sequence[EncoderChoice]"


def as_specs(encoders: EncoderChoices) -> list[str]:
    """What a worker process needs in order to load each of these encoders."""
    is_several = isinstance(encoders, Sequence | set | Iterator) and not isinstance(encoders, str)
    listed: Any = encoders if is_several else [encoders]
    specs: list[str] = []
    for encoder in listed:
        if not isinstance(encoder, str):
            specs.append(PackedNetwork.of(encoder))
            continue
        parse_spec(encoder)
        spec = absolute_spec(encoder) if encoder.startswith(PY) else encoder
        if spec not in specs:
            specs.append(spec)
    if not specs:
        raise SlidewiseError("No encoder was given.")
    return specs


def at_stored_commits(specs: list[str], store: Store | None) -> list[str]:
    """The specs, of which each that continues a folder of the store now names that folder's commit on the hub."""
    if store is None:
        return specs
    stored = {}
    for folder in store.encoders:
        first = next(store.readable_files(folder), None)
        recorded = first.provenance.get("spec") if first else None
        with suppress(SlidewiseError):  # such as a preset of a later version
            commits = commits_in(recorded) if recorded else {}
            if recorded and commits:
                stored[re.sub(rf":({'|'.join(map(re.escape, commits.values()))})\b", "", recorded)] = recorded
                name = parse_spec(recorded).name
                if folder == name.replace(TIMM, "timm-"):
                    stored[name] = recorded
    return [stored.get(absolute_spec(spec), spec) for spec in specs]


def unread_configs(specs: list[str], identities: dict[str, dict[str, Any]], has_own_scale: bool) -> list[Notice]:
    """A warning for each file of weights that lies beside a timm configuration with another normalisation.

    Args:
        specs: What the user gave.
        identities: What was loaded for them.
        has_own_scale: Whether all are pathology presets, which know better than their repositories do.
    """
    used = [[identity["mean"], identity["std"]] for identity in identities.values()]
    warnings = []
    for file in filter(None, map(weights_file, specs)):
        stated = _stated_normalisation(file.with_name("config.json")) if file.suffix else None
        if stated and stated not in used and not has_own_scale:
            text = (
                f"The config.json beside {file} states mean {stated[0]} and std {stated[1]}, and it was not read. "
                "If it describes these weights, the features are wrong: name the folder in place of the file."
            )
            warnings.append(Notice("unread-config", text))
    return warnings


def _stated_normalisation(path: Path) -> list[Any] | None:
    with suppress(OSError, KeyError, TypeError, ValueError):
        pixels = json.loads(path.read_bytes())["pretrained_cfg"]
        return [pixels["mean"], pixels["std"]]
    return None
