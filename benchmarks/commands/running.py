"""Run one case: the command at each size, then its Python call and each peer, in a process apiece."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from threading import Event, Thread
from typing import Any

from benchmarks.commands.calls import browse
from benchmarks.commands.cases import Case
from benchmarks.harness import PEERS, unpinned

HERE = Path(__file__).parent
SAMPLE_S = 0.05
AS_INSTALLED = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "", "PYTHONDONTWRITEBYTECODE": ""}


class FailedError(Exception):
    pass


def make_input(maker: str, count: int, folder: Path) -> None:
    from benchmarks.commands import inputs

    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted run left
    folder.mkdir(parents=True)
    getattr(inputs, maker)(folder, count)
    folder.with_suffix(".made").touch()
    os.sync()


def make_inputs(cases: list[Case], root: Path, small_only: bool) -> dict[str, dict[str, Path]]:
    """Each case's folder for each size. Those missing are made in another process, which ends before any timing."""
    found: dict[str, dict[str, Path]] = {case.name: {} for case in cases}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for case in cases:
            for size, count in list(case.sizes.items())[: 1 if small_only else None]:
                found[case.name][size] = folder = root / f"{case.input}-{count}"
                if case.input and not folder.with_suffix(".made").exists():
                    pool.submit(make_input, case.input, count, folder).result()
    return found


def tree_bytes(process: int) -> int:
    """The sum of the peak resident memory of a process and of all that now live below it."""
    with suppress(OSError, IndexError):  # it may have just ended
        own = int(Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        lists = Path(f"/proc/{process}/task").glob("*/children")
        return own + sum(tree_bytes(int(child)) for each in lists for child in each.read_text().split())
    return 0


def launch(command: list[str], serves: bool = False, **environment: str) -> tuple[float, float, str]:
    """Seconds, the peak in GB, and what it printed. A server is timed until it has answered a first visit."""
    peaks, ended = [0], Event()
    environment = unpinned() | AS_INSTALLED | environment
    with tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment) as process:

            def sample() -> None:
                while not ended.wait(SAMPLE_S):
                    peaks.append(tree_bytes(process.pid))

            Thread(target=sample, daemon=True).start()
            try:
                assert process.stdout is not None
                printed = process.stdout.readline() if serves else process.stdout.read()
                failed = browse(printed.split()[-1]) if serves and printed else process.wait()
                seconds = time.perf_counter() - began
            finally:
                ended.set()
                process.terminate()
        if failed:
            errors.seek(0)
            raise FailedError(f"{shlex.join(command)[:300]} failed:\n{printed[-1000:]}{errors.read()[-2000:]}")
    return seconds, max(peaks) / 1e9, printed


def flags(options: dict[str, Any]) -> list[str]:
    values = (",".join(map(str, value)) if isinstance(value, list) else value for value in options.values())
    return [f"--{name.replace('_', '-')}={value}" for name, value in zip(options, values, strict=True)]


def time_calls(target: str, runs: dict[str, Any], **environment: str) -> dict[str, float]:
    if target.startswith("lazyslide"):
        python, environment = [PEERS / "bin/python", "-P", HERE / "timed.py"], {"PYTHONPATH": str(HERE.parent)}
    else:
        python, target = [sys.executable, "-m", f"{__package__}.timed"], f"{__package__}.{target}"
    command = [*python, target, time.time(), json.dumps(runs, default=str)]
    return json.loads(launch(list(map(str, command)), False, **environment)[2].splitlines()[-1])


def run(case: Case, inputs: dict[str, Path], scratch: Path) -> dict[str, Any]:
    """`inputs` has a folder for each size to run, smallest first."""

    def runs(who: str) -> dict[str, tuple[Path, Path, dict[str, Any]]]:
        return {size: (given, scratch / size / who, case.options(case.sizes[size])) for size, given in inputs.items()}

    result: dict[str, Any] = {"command": {}, "peak": {}, "peers": {}}
    for size, (given, out, options) in runs("command").items():
        out.parent.mkdir()
        for file in filter(Path.is_file, given.rglob("*")):
            file.read_bytes()  # so that the first to read it does not pay for the disk
        words = [word.format(given=given, out=out) for word in case.command.split()]
        command = [str(Path(sys.executable).with_name("slidewise")), *words, *flags(options)]
        result["command"][size], result["peak"][size], _ = launch(command, serves=case.name == "view")
    result["call"] = time_calls(f"calls:{case.call}", runs("call"))
    for name, target in case.peers.items():
        if name == "LazySlide" and not PEERS.exists():
            print(f"LazySlide is not timed: {PEERS} is missing, and `make benchmark` creates it.", file=sys.stderr)
            continue
        # FAISS's own OpenBLAS does not know newer processors, and is several times slower unless it is told.
        wide = name == "FAISS" and "avx512f" in Path("/proc/cpuinfo").read_text()
        chosen = {size: each for size, each in runs(name).items() if size != "usual"}
        result["peers"][name] = time_calls(target, chosen, **({"OPENBLAS_CORETYPE": "SkylakeX"} if wide else {}))
    return result
