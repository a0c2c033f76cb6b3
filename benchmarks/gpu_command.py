"""The command line of `gpu_embedding` and `gpu_training`: run a plan's steps, then judge its targets."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.__main__ import found_device
from benchmarks.gpu_case import Case
from benchmarks.schedule import LIMIT_S, Schedule, Slot, steps_of

REHEARSAL_SLACK = 4  # a rehearsal has fewer cores for the steps that run side by side


def main(work: str, about: str, plan: Callable[[Case], list[Slot]], judge: Callable[[Schedule], None]) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.gpu_{work}", description=about)
    parser.add_argument("--rehearse", action="store_true", help="tiny slides and encoders, on any device")
    parser.add_argument("--out", type=Path, default=Path(f"build/gpu-{work}"), help="for results.jsonl and log.txt")
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("SLIDEWISE_TEST_DATA"), help="real slides and weights"
    )
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the steps with one of these in their name")
    options = parser.parse_args()
    device = found_device()
    if device != "cuda" and not options.rehearse:
        parser.error("torch finds no GPU; --rehearse runs without one")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the steps end with us
    slack = REHEARSAL_SLACK if options.rehearse else 1
    with tempfile.TemporaryDirectory() as folder:
        planned = plan(Case(folder, device, options.rehearse, str(options.data.resolve()) if options.data else None))
        names = [step.name for slot in planned for step in steps_of(slot)]
        unknown = [word for word in options.only or () if not any(word in name for name in names)]
        if unknown:
            parser.error(f"no step has {unknown[0]!r} in its name. The steps are: {'; '.join(names)}")
        words = ["make slides", *options.only] if options.only else [""]
        schedule = Schedule(options.out)
        slots = [
            [
                replace(step, seconds=slack * step.seconds)
                for step in steps_of(slot)
                if any(w in step.name for w in words)
            ]
            for slot in planned
        ]
        passed = schedule.run([slot for slot in slots if slot], slack * LIMIT_S)
    print("\nThis was a rehearsal: its figures mean nothing." if options.rehearse else "")
    schedule.print_verdicts()
    judge(schedule)
    sys.exit(not passed)
