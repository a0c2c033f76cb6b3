"""Run steps within a fixed time, each in a process of its own, and keep every result as it comes.

A step reports by calling `record`. One that fails, lacks a library or runs out of time is reported, and the rest go on.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

LIMIT_S = 480
ROOT = Path(__file__).parents[1]
MARK = "@record "
SKIPPED = 77  # as an exit status
Row = dict[str, Any]


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float  # its allowance
    command: Sequence[str]  # run in the repository's root
    needs: Sequence[str] = ()  # modules, without which it is skipped
    environment: Mapping[str, str] = field(default_factory=dict)


Slot = Step | Sequence[Step]  # steps in a sequence run side by side, so none of them should be timing anything


def call(function: str, **arguments: object) -> list[str]:
    """The command that calls `package.module:function` with JSON's kinds of argument."""
    module, name = function.split(":")
    code = f"import json, sys, {module} as m; m.{name}(**json.loads(sys.argv[1]))"
    return [sys.executable, "-c", code, json.dumps(arguments, default=str)]


def record(what: str, **facts: object) -> None:
    """From inside a step. `ok=False` fails the step, which goes on."""
    print(f"\n{MARK}{json.dumps({'what': what, **facts}, default=float)}", flush=True)


def skip(why: str) -> NoReturn:
    print(why, flush=True)
    sys.exit(SKIPPED)


def steps_of(slot: Slot) -> Sequence[Step]:
    return [slot] if isinstance(slot, Step) else slot


def allowance(slots: Sequence[Slot]) -> float:
    return sum(max(step.seconds for step in steps_of(slot)) for slot in slots)


def is_installed(module: str) -> bool:
    with suppress(ImportError):
        return find_spec(module) is not None
    return False


class Schedule:
    """Adds to `results.jsonl` and `log.txt` in `out`. A step may also use the time that earlier ones left."""

    def __init__(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.out, self.rows, self._writing = out, list[Row](), threading.Lock()
        self._running: set[subprocess.Popen] = set()

    def run(self, slots: Sequence[Slot], limit_s: float = LIMIT_S) -> bool:
        """Whether no step failed or ran out of time."""
        if (total := allowance(slots)) >= limit_s:
            raise ValueError(f"The allowances add up to {total:g} s, which is not under {limit_s:g} s.")
        start, verdicts = time.monotonic(), []
        for slot in slots:
            with ThreadPoolExecutor(len(steps := steps_of(slot))) as pool:
                try:
                    verdicts += pool.map(self._run_step, steps, [start + step.seconds for step in steps])
                finally:  # Ctrl-C does not reach the steps
                    for process in list(self._running):
                        end(process)
            start += allowance([slot])
        return set(verdicts) <= {"ok", "skipped"}

    def add(self, step: str, **facts: object) -> None:
        shown = (f"{key} {value:.7g}" if isinstance(value, float) else f"{key} {value}" for key, value in facts.items())
        with self._writing, (self.out / "results.jsonl").open("a") as file:
            self.rows.append({"step": step, **facts})
            print(json.dumps(self.rows[-1]), file=file)
            print(f"[{step}] {', '.join(shown).removeprefix('what ')}", flush=True)

    def print_verdicts(self) -> None:
        for row in self.rows:
            if "verdict" in row:
                print(f"  {row['step']:<44}{row['verdict']:<12}{row['seconds']:>5.0f} s  {row.get('why', '')}".rstrip())

    def _run_step(self, step: Step, deadline: float) -> str:
        began = time.monotonic()
        if missing := [module for module in step.needs if not is_installed(module)]:
            verdict, why = "skipped", f"{', '.join(missing)} is not installed"
        else:
            try:
                verdict, why = self._watch(step, deadline)
            except OSError as error:
                verdict, why = "FAILED", str(error)
        seconds = round(time.monotonic() - began, 1)
        self.add(step.name, verdict=verdict, seconds=seconds, **({"why": why} if why else {}))
        return verdict

    def _watch(self, step: Step, deadline: float) -> tuple[str, str]:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **step.environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
        )
        self._running.add(process)
        said: list[str] = []
        listener = threading.Thread(target=self._listen, args=[step, process, said], daemon=True)
        listener.start()
        status = None
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(deadline - time.monotonic())
        end(process)
        self._running.discard(process)
        listener.join(1)  # a process that left the group may hold the pipe for ever
        wrong = [row["what"] for row in self.rows if row["step"] == step.name and row.get("ok") is False]
        if status is None:
            return "OUT OF TIME", ""
        if status:
            return "skipped" if status == SKIPPED else "FAILED", said[-1][:200] if said else f"exit status {status}"
        return ("FAILED", "; ".join(wrong)[:200]) if wrong else ("ok", "")

    def _listen(self, step: Step, process: subprocess.Popen, said: list[str]) -> None:
        assert process.stdout
        with process.stdout:
            for line in filter(None, map(str.rstrip, process.stdout)):
                if line.startswith(MARK):
                    with suppress(ValueError):  # cut short by the end of its time
                        self.add(step.name, **json.loads(line.removeprefix(MARK)))
                        continue
                said[:] = [line]
                with self._writing, (self.out / "log.txt").open("a") as log:
                    print(f"[{step.name}] {line}", file=log)


def end(process: subprocess.Popen) -> None:
    """The process and all that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # a hung driver can keep it from dying
        process.wait(1)
