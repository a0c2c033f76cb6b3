"""Check and time training and the probes on a GPU, offline, in under eight minutes."""

import sys
from collections.abc import Iterator
from operator import ge, lt, truediv
from typing import Any

from benchmarks.gpu_case import Case
from benchmarks.gpu_command import main
from benchmarks.gpu_training_case import TIMED
from benchmarks.schedule import ROOT, Row, Schedule, Slot, Step, call
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.workers.process import ENVIRONMENT

CHECKS_S = 165
TRAINING_S = {"simclr": 45, "swav": 58, "srcl": 62}
TESTS = {
    "augmentation and the feed": ["augment", "training_data", "gpu_training"],
    "losses, top-k and probes": ["training", "topk", "probes_models", "predict", "search"],
    "MIL, detection, segmentation": ["mil", "mil_models", "dense"],
}
# Each graph that a timed run needs. SwAV's global crops take SimCLR's. All four fit on the card together.
GRAPHS = [("simclr", "global"), ("swav", "local"), ("srcl", "online"), ("srcl", "target")]


def plan(case: Case) -> list[Slot]:
    timed = {"HF_HUB_OFFLINE": "1"} | ({} if case.device == "cuda" else {"TRITON_INTERPRET": "1"})
    one_core = timed | ENVIRONMENT
    methods = list(PUBLISHED)

    def step(title: str, seconds: float, function: str, environment: dict = timed, **arguments: object) -> Step:
        return Step(title, seconds, call(f"benchmarks.gpu_{function}", case=vars(case), **arguments), (), environment)

    def check(title: str, function: str, **arguments: object) -> Step:
        return step(title, CHECKS_S, function, one_core, **arguments)

    def tests(title: str, names: list[str]) -> Step:
        files = [str(path) for name in names for path in (ROOT / "tests").rglob(f"test_{name}.py")]
        command = [sys.executable, "-m", "pytest", "-qm", "gpu", *files]
        return Step(f"pytest -m gpu: {title}", CHECKS_S, command, ["pytest"], one_core)

    untimed = [
        *(tests(title, names) for title, names in TESTS.items()),
        *(check(f"losses fall, {n + 1} of 2", "training_checks:losses_fall", methods=methods[n::2]) for n in range(2)),
        check("back ends, and pixels stay", "training_checks:pixels_stay"),
        check("make slides and patches", "training_timings:make_slides"),
        check("make bags for CLAM", "probe_timings:make_bags"),
        *(
            check(f"compile {method}, {graph}", "training_timings:compile_graph", method=method, graph=graph)
            for method, graph in (GRAPHS if case.device == "cuda" else GRAPHS[-1:])
        ),
    ]
    return [
        untimed,
        *(step(f"train {name}", TRAINING_S[name], "training_timings:side_by_side", method=name) for name in TIMED),
        step("linear sweep", 27, "probe_timings:linear"),
        step("five-fold CLAM", 48, "probe_timings:clam"),
        step("retrieval", 65, "probe_timings:retrieval"),
    ]


def targets(rows: list[Row]) -> Iterator[Row]:
    def find(what: str, key: str = "seconds") -> Any:
        return next((row[key] for row in rows if row.get("what") == what and key in row), None)

    def ratio(*pair: float | None) -> float | None:
        return None if None in pair else truediv(*pair)

    def target(what: str, measured: float | None, holds: Any, asked: float) -> Row:
        result = "not measured" if measured is None else "met" if holds(measured, asked) else "MISSED"
        return {"what": what, "measured": measured, "at_least" if holds is ge else "under": asked, "result": result}

    def speed_up(what: str, key: str = "seconds") -> float | None:
        return ratio(find(f"{what}, baseline", key), find(what, key))

    for method in TIMED:
        yield target(f"{method}, times the baseline", speed_up(method, "step_s"), ge, 2)
        yield target(f"{method}, share spent waiting for input", find(method, "waiting"), lt, 0.05)
    yield target("top-S search, share of a step", ratio(find("top-S search"), find("srcl", "step_s")), lt, 0.02)
    yield target("linear sweep, times the baseline", speed_up("linear sweep"), ge, 20)
    whole = find("retrieval")
    projected = find("retrieval, a tenth", "projected_s")
    if whole is None and projected is not None and projected >= 30:  # a projection can miss, but never meet
        yield target("retrieval, seconds, projected from a tenth", projected, lt, 30)
    else:
        yield target("retrieval, seconds", whole, lt, 30)
    yield target("five-fold CLAM-SB, times the baseline", speed_up("CLAM-SB"), ge, 3)


def judge(schedule: Schedule) -> None:
    if absent := [row["what"] for row in schedule.rows if row.get("installed") is False]:
        schedule.add("back ends", absent=", ".join(absent), so="they were neither checked nor timed")
    for row in list(targets(schedule.rows)):
        schedule.add("target", **row)


if __name__ == "__main__":
    main("training", __doc__, plan, judge)
