"""The benchmarks' step runner, and the plan that must fit into eight minutes."""

import json
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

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
    with pytest.raises(ValueError, match="add up to 480 s"):
        Schedule(tmp_path).run([Step("a", 240, []), [Step("b", 240, []), Step("c", 1, [])]])


def test_a_target_takes_the_best_baseline_and_is_not_judged_without_one():
    rates = [("baseline, 20x jpeg-rgb", 1000), ("baseline, 20x jpeg-rgb", 3000), ("ResNet-50 alone", 20_000)]
    first, _, second, *_ = targets([{"what": what, "rate": rate} for what, rate in rates])
    assert (first[1:], second[1:]) == ((None, 15_000), (None, None))
