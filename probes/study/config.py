"""What a study's file says. Paths in it are relative to its folder."""

import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.settings import DEFAULT_ENCODER, MICROSCOPE_MPP, InputKind, Settings
from slidewise.engine.core.urls import is_url
from slidewise.engine.core.validation import REQUIRED, setting, settings_class
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.training.settings import MethodName, Training
from slidewise.probes.cohort.settings import MIN_COVER, TableOptions
from slidewise.probes.dense.settings import SETTINGS as TUNINGS
from slidewise.probes.dense.settings import Tuning
from slidewise.probes.mil.settings import OWN, Mil
from slidewise.probes.predict.settings import Scoring
from slidewise.probes.solvers.settings import PROBES, Linear, Probe, Tsne
from slidewise.probes.study.tables import Table, build, keyed, read_toml

NAME = re.compile(r"\w[\w.+=-]{0,39}")  # it names a folder
TASKS: dict[str, type] = {"mil": Mil, **TUNINGS}
PATHS = ("inputs", "pretrain", "labels", "annotations", "split_file", "masks", "data")
MAX_ENCODERS = 200


@settings_class
class Data(TableOptions):
    """The table `[data]`: the study's slides or patches, and their labels."""

    inputs: tuple[str, ...] = setting((), "Slides, folders of slides or of patches, or manifest tables.")
    sample: bool = setting(False, "Use the synthetic sample and its annotations in place of inputs.")
    pretrain: tuple[str, ...] = setting((), "Other inputs to train on, in place of the training set of inputs.")
    labels: tuple[str, ...] = setting((), "Tables of labels for slides, tiles, patches or patients.")
    annotations: str | None = setting(None, "A folder of GeoJSON or XML files, named by slide id.")
    min_cover: float = setting(MIN_COVER, "Share of a tile that an annotated class must cover.", low=0, high=1)
    background: str | None = setting(None, "The class of tiles outside every annotation.")
    split_file: str | None = setting(None, "A split file in CLAM's form.")
    slide_mpp: float | None = setting(
        None,
        "Microns per pixel of slides that state no believable scale.",
        low=MICROSCOPE_MPP[0],
        high=MICROSCOPE_MPP[1],
    )
    kind: InputKind = setting("auto", "Whether small plain images are slides or patches.")
    masks: str | None = setting(None, "A folder of your own tissue masks, named by slide id.")
    max_tiles: int | None = setting(None, "Train on a random sample of this many tiles of each slide.", low=1)
    probe_tiles: int | None = setting(None, "Probe a random sample of this many tiles in all.", low=100)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sample == bool(self.inputs):
            raise SlidewiseError("give either inputs or sample = true.")


@settings_class
class StartingEncoder:
    """The key that a run has besides the settings of `train`."""

    encoder: str = setting(DEFAULT_ENCODER, "The encoder that the run starts from, as NAME or NAME@WEIGHTS.")


@settings_class
class TaskData(TableOptions):
    """The keys that a table `[tasks.NAME]` has besides the task's own settings."""

    task: Literal["mil", "classify", "detect", "segment"] = setting(REQUIRED, "What the task learns.")
    data: str | None = setting(None, "The folder of labelled images, for every task but mil.")
    labels: tuple[str, ...] = setting((), "Tables of labels. Without them, mil takes the study's own.")
    split_file: str | None = setting(None, "A split file in CLAM's form.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.task == "mil") == bool(self.data):
            raise SlidewiseError("mil takes the study's own slides, and every other task needs data.")


@settings_class
class External(Scoring):
    """A table `[tasks.NAME.external]`: another cohort, on which the saved models of a `mil` task are scored."""

    inputs: tuple[str, ...] = setting((), "Slides, folders of slides or of patches, or manifest tables.")
    labels: tuple[str, ...] = setting((), "Tables of labels for the slides or their patients.")
    slide_mpp: float | None = setting(
        None,
        "Microns per pixel of slides that state no believable scale.",
        low=MICROSCOPE_MPP[0],
        high=MICROSCOPE_MPP[1],
    )
    kind: InputKind = setting("auto", "Whether small plain images are slides or patches.")
    masks: str | None = setting(None, "A folder of your own tissue masks, named by slide id.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.inputs and self.labels):
            raise SlidewiseError("give both inputs and labels.")

    def scoring(self) -> dict[str, Any]:
        """The keyword arguments of `predict` that say how the tables are read."""
        return {each.name: getattr(self, each.name) for each in fields(Scoring)}


@settings_class
class TopLevel:
    """The keys and tables at the top of the file."""

    data: Table = setting(REQUIRED, "The slides or patches, their labels and their tiling.")
    title: str = setting("Study", "The title of the report.")
    baselines: tuple[str, ...] = setting((), "Encoders that are compared without being trained.")
    rank_by: Literal["accuracy", "balanced_accuracy", "f1", "auc", "auprc"] = setting(
        "accuracy", "The linear probe's score that ranks encoders."
    )
    seed: int = setting(0, "Seed of every random choice.", low=0, high=2**31)
    train: Table = setting({}, "Training settings that all runs share.")
    runs: Table = setting({}, "A table of training settings for each run.")
    probes: Table = setting({Tsne.name: {}}, "A table of settings for each probe.")
    tasks: Table = setting({}, "A table of settings for each downstream task.")


@dataclass(frozen=True)
class Study:
    """A study's file, checked, with every path made absolute."""

    title: str
    rank_by: str
    seed: int
    data: Data
    tiles: Settings
    baselines: dict[str, str]  # from the encoder as it was typed, to the same with an absolute path
    runs: dict[str, tuple[str, Training]]  # by name: the encoder to start from, and how to train it
    probes: dict[str, Probe]
    tasks: dict[str, tuple[TaskData, Mil | Tuning]]
    externals: dict[str, External] = field(default_factory=dict)  # by the name of their task
    notes: tuple[str, ...] = ()  # for the report


def read_study(file: str | Path) -> Study:
    """Read and check a study's TOML file. An error names the file, the table and the key."""
    path = user_path(file)
    table = read_toml(path)
    try:
        return _study(table, path.absolute().parent)
    except SlidewiseError as error:
        raise SlidewiseError(f"{path}: {error}") from error


def _study(table: Table, folder: Path) -> Study:
    (top,) = build((TopLevel,), keyed(table, "The file"), "The file")
    data, tiles = build((Data, Settings), _of_inputs(top.data, "[data]"), "[data]")
    runs = {name: _run(name, own, top, folder) for name, own in _named(top.runs, "runs").items()}
    count = len(top.baselines) + sum(len(training.snapshots) for _, training in runs.values())
    if not 0 < count <= MAX_ENCODERS:
        raise SlidewiseError(
            f"It compares {count:,} snapshots and baselines, and 1 to {MAX_ENCODERS} are needed: "
            "see [runs.NAME], snapshot_every and baselines."
        )
    probes: dict[str, Probe] = {Linear.name: Linear()}
    probes |= {name: _probe(name, own) for name, own in _named(top.probes, "probes").items()}
    tasks = {}
    externals = {}
    for name, own in _named(top.tasks, "tasks").items():
        external = own.pop("external", None)
        tasks[name] = _task(name, own, top.seed, folder)
        if external is not None:
            externals[name] = _external(name, external, tasks[name][0], folder)
    twice = probes.keys() & tasks.keys()
    if twice:
        raise SlidewiseError(f"{min(twice)} names both a probe and a task, whose rows could not be told apart.")
    baselines = {spec: _absolute_spec(spec, folder) for spec in top.baselines}
    twice = baselines.keys() & runs.keys()
    if twice:
        raise SlidewiseError(f"{min(twice)} names both a run and a baseline.")
    data = _with_absolute_paths(data, folder)
    return Study(top.title, top.rank_by, top.seed, data, tiles, baselines, runs, probes, tasks, externals)


def _of_inputs(table: Any, where: str) -> Table:
    """`as`, which the command line has, cannot be the name of a field."""
    return {"kind" if key == "as" else key: value for key, value in keyed(table, where).items()}


def _named(tables: Table, section: str) -> dict[str, Table]:
    for name in tables:
        if not NAME.fullmatch(name):
            raise SlidewiseError(f"[{section}.{name}]: a name is up to 40 letters, digits and _ . + = -")
    if len({name.lower() for name in tables}) < len(tables):
        raise SlidewiseError(f"Two names in [{section}] differ only in case.")
    return {name: keyed(table, f"[{section}.{name}]") for name, table in tables.items()}


def _run(name: str, own: Table, top: TopLevel, folder: Path) -> tuple[str, Training]:
    if "size" in own:  # the same weights at two sizes would claim one folder of the store
        raise SlidewiseError(f"[runs.{name}]: size is the same for all runs, so it belongs in [train].")
    table = {"seed": top.seed} | keyed(top.train, "[train]")
    if name in get_args(MethodName):
        table["method"] = name
    start, training = build((StartingEncoder, Training), table | own, f"[runs.{name}], with [train],")
    return _absolute_spec(start.encoder, folder), training


def _probe(name: str, own: Table) -> Probe:
    """A table that says which `probe` it is may have any name, so that retrieval can run on tiles and on slides."""
    kind = str(own.pop("probe", name))
    if kind not in PROBES:
        raise SlidewiseError(f"There is no probe {kind!r}. The probes are {', '.join(PROBES)}.")
    if kind != name and {kind, name} & {Linear.name, Tsne.name}:
        raise SlidewiseError(f"[probes.{name}]: a study has one linear probe and one t-SNE, under their own names.")
    (settings,) = build((PROBES[kind],), own, f"[probes.{name}]")
    return settings


def _task(name: str, own: Table, seed: int, folder: Path) -> tuple[TaskData, Mil | Tuning]:
    table: Table = {"seed": seed, "task": name} | own
    if str(table["task"]) not in TASKS:
        raise SlidewiseError(f"[tasks.{name}] needs a task: one of {', '.join(TASKS)}.")
    data, settings = build((TaskData, TASKS[table["task"]]), table, f"[tasks.{name}]")
    if isinstance(settings, Mil):
        settings = replace(settings, model=tuple(_absolute_network(str(model), folder) for model in settings.models))
    return _with_absolute_paths(data, folder), _with_absolute_paths(settings, folder)


def _external(name: str, table: Any, task: TaskData, folder: Path) -> External:
    where = f"[tasks.{name}.external]"
    if task.task != "mil":
        raise SlidewiseError(f"{where}: only a mil task is scored on another cohort.")
    (cohort,) = build((External,), _of_inputs(table, where), where)
    return _with_absolute_paths(cohort, folder)


def _with_absolute_paths(settings: Any, folder: Path) -> Any:
    changes: dict[str, Any] = {}
    for key in PATHS:
        value = getattr(settings, key, None)
        if isinstance(value, tuple):
            changes[key] = tuple(path if is_url(path) else str(folder / user_path(path)) for path in value)
        elif value:
            changes[key] = str(folder / user_path(value))
    return replace(settings, **changes)


def _absolute_network(model: str, folder: Path) -> str:
    """A network of the user's own may be named by its file, as `py:FILE.py:CLASS`."""
    file, _, name = model.removeprefix(OWN).rpartition(":")
    return f"{OWN}{folder / user_path(file)}:{name}" if model.startswith(OWN) and file.endswith(".py") else model


def _absolute_spec(text: str, folder: Path) -> str:
    spec = parse_spec(text)
    return f"{spec.name}@{folder / spec.weights}" if isinstance(spec.weights, Path) else text
