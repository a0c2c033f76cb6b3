"""The benchmarks' step runner, and the plan that must fit into eight minutes."""

import json
import sys

import pytest

from benchmarks import gpu_profile, gpu_training
from benchmarks.gpu_case import Case
from benchmarks.gpu_embedding import plan, targets
from benchmarks.schedule import LIMIT_S, Schedule, Step, allowance, call


def python(code):
    return [sys.executable, "-c", f"from benchmarks.schedule import *; {code}"]


def test_every_way_of_ending_is_reported_and_the_rest_go_on(tmp_path):
    hangs = Step("hangs", 0.5, ["sh", "-c", """echo '@record {"what": "early"}'; sleep 600 & sleep 600"""])
    together = [
        Step("raises", 60, python("1 / 0")),
        Step("wrong", 60, call("benchmarks.schedule:record", what="sum", ok=False)),
        Step("lacks", 60, python("1 / 0"), needs=["no_such.module"]),
        Step("skips", 60, python("skip('no data')")),
    ]
    assert not Schedule(tmp_path).run([hangs, together, Step("fine", 60, python("record('speed', rate=2)"))])
    rows = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert {row["step"]: (row["verdict"], row.get("why")) for row in rows if "verdict" in row} == {
        "hangs": ("OUT OF TIME", None),
        "raises": ("FAILED", "ZeroDivisionError: division by zero"),
        "wrong": ("FAILED", "sum"),
        "lacks": ("skipped", "no_such.module is not installed"),
        "skips": ("skipped", "no data"),
        "fine": ("ok", None),
    }
    assert [row["what"] for row in rows if "what" in row] == ["early", "sum", "speed"]
    assert "Traceback" in (tmp_path / "log.txt").read_text()


def test_the_allowances_must_fit(tmp_path):
    assert allowance(plan(Case("", "cuda", False, None))) < LIMIT_S
    assert allowance(gpu_training.plan(Case("", "cuda", False, None))) < LIMIT_S
    with pytest.raises(ValueError, match="add up to 480 s"):
        Schedule(tmp_path).run([Step("a", 240, []), [Step("b", 240, []), Step("c", 1, [])]])


def test_a_target_takes_the_best_baseline_and_is_not_judged_without_one():
    rates = [("baseline, 20x jpeg-rgb", 1000), ("baseline, 20x jpeg-rgb", 3000), ("ResNet-50 alone", 20_000)]
    first, _, second, *_ = targets([{"what": what, "rate": rate} for what, rate in rates])
    assert (first[1:], second[1:]) == ((None, 15_000), (None, None))


def test_training_targets_are_judged_only_on_what_was_measured():
    rows = [
        {"what": "simclr, baseline", "step_s": 0.4},
        {"what": "simclr", "step_s": 0.2, "waiting": 0.05},
        {"what": "srcl", "step_s": 0.2, "waiting": 0.0},
        {"what": "top-S search", "seconds": 0.001},
        {"what": "CLAM-SB", "seconds": 10},
        {"what": "CLAM-SB, baseline", "seconds": 29},
        {"what": "retrieval, a tenth", "projected_s": 12},
    ]
    results = [row["result"] for row in gpu_training.targets(rows)]
    assert results == ["met", "MISSED", *["not measured"] * 3, "met", "met", *["not measured"] * 2, "MISSED"]
    *_, retrieval, _ = gpu_training.targets([{"what": "retrieval, a tenth", "projected_s": 90}])
    assert (retrieval["measured"], retrieval["result"]) == (90, "MISSED")


def test_a_profile_counts_copies_to_the_host_and_overlapping_work_once():
    def copy(way, ts, size):
        return {"cat": "gpu_memcpy", "name": f"Memcpy {way}", "ts": ts, "dur": 10, "args": {"bytes": size}}

    kernel, on_host = ({"cat": kind, "name": "gemm", "ts": 100, "dur": 60} for kind in ("kernel", "cpu_op"))
    events = [kernel, on_host, copy("HtoD", 110, 500), copy("DtoD", 120, 900), copy("DtoH", 190, 70)]
    found = gpu_profile.summarise(events)
    assert (found["busy"], found["bytes_to_the_card"], found["bytes_to_the_host"]) == (0.7, 500, 70)
    assert not found["sees_copies"] and found["longest"]["gemm"] == 0.667
    marked = gpu_profile.summarise([*events, copy("DtoH", 300, gpu_profile.MARKER_BYTES)])
    assert marked["sees_copies"] and marked["bytes_to_the_host"] == 70
