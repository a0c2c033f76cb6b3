"""Time every command, its Python call and its peers, at three sizes: `python -m benchmarks.commands`.

Inputs are synthetic and weights random, so nothing is downloaded. It needs Linux, and about 2 GB of disk.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.commands import running
from benchmarks.commands.cases import CASES, Case

HEADINGS = (
    "Case",
    "Usual input",
    "Command, s",
    "Call, s",
    "Peak, GB",
    "Growth (job)",
    "Best peer",
    "Ratio, small",
    "Ratio, tenfold",
)


def row(case: Case, result: dict[str, Any]) -> list[str]:
    def listed(values: dict[str, float], form: str) -> str:
        return " / ".join(
            format(value, ".3f" if value < 0.01 else ".2f" if value < 1 else form) for value in values.values()
        )

    def ratio(size: str, ours: dict[str, float]) -> str:
        if not peers or size not in ours:
            return ""
        value = min(peer[size] for peer in peers.values()) / ours[size]
        return f"**{value:.2f}**" if value < 1 else f"{value:.2f}"

    call, peers = result["call"], result["peers"]
    return [
        case.name,
        case.usual.format(case.counts[-1]),
        listed(result["command"], ".1f"),
        listed(call, ".1f"),
        listed(dict(list(result["peak"].items())[-2:]), ".2f"),
        f"{call['tenfold'] / call['usual']:.1f} ({case.job})" if "tenfold" in call else "",
        min(peers, key=lambda name: [*peers[name].values()][-1], default="none"),
        ratio("small", result["command"]),
        ratio("tenfold", call),
    ]


def line(cells: Any) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=CASES, default=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rehearse", action="store_true", help="the small inputs only")
    parser.add_argument("--folder", type=Path, help="keep the inputs and results here, so that several runs add up")
    options = parser.parse_args()

    failed = False
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).absolute()
        (results := folder / ("rehearsed" if options.rehearse else "results")).mkdir(parents=True, exist_ok=True)
        cases = [CASES[name] for name in options.only]
        inputs = running.make_inputs(cases, folder / "inputs", options.rehearse)
        for case in cases:
            began = time.perf_counter()
            (path := results / f"{case.name}.json").unlink(missing_ok=True)
            try:
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    path.write_text(json.dumps(running.run(case, inputs[case.name], Path(scratch))))
            except running.FailedError as error:
                print(error, file=sys.stderr)
                failed = True
            print(f"{case.name}: {time.perf_counter() - began:.0f} s", file=sys.stderr, flush=True)
        print(line(HEADINGS), "|" + "---|" * len(HEADINGS), sep="\n")
        for name, case in CASES.items():
            if (path := results / f"{name}.json").exists():
                print(line(row(case, json.loads(path.read_text()))))
    sys.exit(failed)


if __name__ == "__main__":
    main()
