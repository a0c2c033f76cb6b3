"""What a study's file says. Paths in it are relative to its folder."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.settings import DEFAULT_ENCODER, InputKind, Settings
from slidewise.engine.core.validation import check_range
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.training.settings import MethodName, Training
from slidewise.probes import settings as probing
from slidewise.probes.cohort.settings import MIN_COVER
from slidewise.probes.dense.settings import SETTINGS as TUNINGS
from slidewise.probes.dense.settings import Tuning
from slidewise.probes.mil.settings import Mil
from slidewise.probes.settings import Linear, Probe, Tsne
from slidewise.probes.study.tables import Table, build, keyed, read_toml

NAME = re.compile(r"\w[\w.+=-]{0,39}")  # it names a folder
PROBES = {probe.name: type(probe) for probe in probing.ALL_PROBES}
TASKS: dict[str, type] = {"mil": Mil, **TUNINGS}
PATHS = ("inputs", "pretrain", "labels", "annotations", "split_file", "masks", "data")
MAX_ENCODERS = 200


@dataclass(frozen=True)
class Data:
    inputs: tuple[str, ...] = ()
    sample: bool = False  # in place of `inputs`: the synthetic sample, with its annotations
    pretrain: tuple[str, ...] = ()  # trained on in place of the train part of `inputs`
    labels: tuple[str, ...] = ()
    label_column: str | None = None
    annotations: str | None = None
    min_cover: float = MIN_COVER
    background: str | None = None
    split_file: str | None = None
    slide_mpp: float | None = None
    kind: InputKind = "auto"
    masks: str | None = None
    max_tiles: int | None = None  # of each slide, in training
    probe_tiles: int | None = None  # in all, in the probes

    def __post_init__(self) -> None:
        if self.sample == bool(self.inputs):
            raise SlidewiseError("give either inputs or sample = true.")
        check_range("max_tiles", self.max_tiles, 1)
        check_range("probe_tiles", self.probe_tiles, 100)


@dataclass(frozen=True)
class Start:
    encoder: str = DEFAULT_ENCODER


@dataclass(frozen=True)
class TaskData:
    task: Literal["mil", "classify", "detect", "segment"]
    data: str | None = None  # the images, for all but mil
    labels: tuple[str, ...] = ()  # for mil, the study's own unless others are given
    label_column: str | None = None
    split_file: str | None = None

    def __post_init__(self) -> None:
        if (self.task == "mil") == bool(self.data):
            raise SlidewiseError("mil takes the study's own slides, and every other task needs data.")


@dataclass(frozen=True)
class Outline:
    """The file's top level."""

    data: dict[str, Any]
    title: str = "Study"
    baselines: tuple[str, ...] = ()
    rank_by: Literal["accuracy", "f1", "auc"] = "accuracy"
    seed: int = 0
    train: dict[str, Any] = field(default_factory=dict)
    runs: dict[str, Any] = field(default_factory=dict)
    probes: dict[str, Any] = field(default_factory=lambda: {Tsne.name: {}})
    tasks: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_range("seed", self.seed, 0, 2**31)


@dataclass(frozen=True)
class Study:
    title: str
    rank_by: str
    seed: int
    data: Data
    tiles: Settings
    baselines: dict[str, str]  # as typed -> as found from any folder
    runs: dict[str, tuple[str, Training]]  # by name: the encoder to start from, and the recipe
    probes: dict[str, Probe]
    tasks: dict[str, tuple[TaskData, Mil | Tuning]]
    notes: tuple[str, ...] = ()  # for the report


def read_study(file: str | Path) -> Study:
    table = read_toml(path := user_path(file))
    try:
        return _study(table, path.absolute().parent)
    except SlidewiseError as error:
        raise SlidewiseError(f"{path}: {error}") from error


def _study(table: Table, folder: Path) -> Study:
    (outline,) = build((Outline,), keyed(table, "The file"), "The file")
    given = {"kind" if key == "as" else key: value for key, value in keyed(outline.data, "[data]").items()}
    data, tiles = build((Data, Settings), given, "[data]")
    runs = {name: _run(name, own, outline, folder) for name, own in _named(outline.runs, "runs").items()}
    count = len(outline.baselines) + sum(len(training.snapshots) for _, training in runs.values())
    if not 0 < count <= MAX_ENCODERS:
        raise SlidewiseError(
            f"It compares {count:,} snapshots and baselines, and 1 to {MAX_ENCODERS} are needed: "
            "see [runs.NAME], snapshot_every and baselines."
        )
    probes: dict[str, Probe] = {Linear.name: Linear()}
    for name, own in outline.probes.items():
        if name not in PROBES:
            raise SlidewiseError(f"There is no probe {name!r}. The probes are {', '.join(PROBES)}.")
        (probes[name],) = build((PROBES[name],), keyed(own, where := f"[probes.{name}]"), where)
    tasks = {name: _task(name, own, outline.seed, folder) for name, own in _named(outline.tasks, "tasks").items()}
    baselines = {spec: _spec(spec, folder) for spec in outline.baselines}
    if twice := baselines.keys() & runs.keys():
        raise SlidewiseError(f"{min(twice)} names both a run and a baseline.")
    data = _placed(data, folder)
    return Study(outline.title, outline.rank_by, outline.seed, data, tiles, baselines, runs, probes, tasks)


def _named(tables: Table, section: str) -> dict[str, Table]:
    for name in tables:
        if not NAME.fullmatch(name):
            raise SlidewiseError(f"[{section}.{name}]: a name is up to 40 letters, digits and _ . + = -")
    if len({name.lower() for name in tables}) < len(tables):
        raise SlidewiseError(f"Two names in [{section}] differ only in case.")
    return {name: keyed(table, f"[{section}.{name}]") for name, table in tables.items()}


def _run(name: str, own: Table, outline: Outline, folder: Path) -> tuple[str, Training]:
    if "size" in own:  # the same weights at two sizes would claim one folder of the store
        raise SlidewiseError(f"[runs.{name}]: size is the same for all runs, so it belongs in [train].")
    named = {"method": name} if name in get_args(MethodName) else {}
    table = {"seed": outline.seed} | keyed(outline.train, "[train]") | named | own
    start, training = build((Start, Training), table, f"[runs.{name}], with [train],")
    return _spec(start.encoder, folder), training


def _task(name: str, own: Table, seed: int, folder: Path) -> tuple[TaskData, Mil | Tuning]:
    table: Table = {"seed": seed} | ({"task": name} if name in TASKS else {}) | own
    if str(table.get("task")) not in TASKS:
        raise SlidewiseError(f"[tasks.{name}] needs a task: one of {', '.join(TASKS)}.")
    data, settings = build((TaskData, TASKS[table["task"]]), table, f"[tasks.{name}]")
    return _placed(data, folder), _placed(settings, folder)


def _placed(settings: Any, folder: Path) -> Any:
    def place(value: Any) -> Any:
        return tuple(map(place, value)) if isinstance(value, tuple) else os.fspath(folder / user_path(value))

    return replace(settings, **{key: place(value) for key in PATHS if (value := getattr(settings, key, None))})


def _spec(text: str, folder: Path) -> str:
    spec = parse_spec(text)
    return f"{spec.name}@{folder / spec.weights}" if isinstance(spec.weights, Path) else text
