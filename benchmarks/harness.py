"""Make the slides, run a contender in a process of its own, and print a line of the table."""

import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from openslide import OpenSlide

from slidewise.engine.encoders.presets import PRESETS
from slidewise.engine.sample.kidney import draw_kidney
from slidewise.engine.slides.svs import write_svs
from slidewise.engine.workers.process import ENVIRONMENT

TILE_UM = 128
TISSUE_PX = (1216, 2240)
PEERS = Path(".venv-lazyslide")
SLIDE2VEC = Path(".venv-slide2vec")


@dataclass
class Bench:
    folder: Path
    device: str
    tissue_slide: Path | None

    @cached_property
    def tissue(self) -> np.ndarray:
        """The middle of the user's slide, or else of a synthetic needle core."""
        if self.tissue_slide is None:
            return draw_kidney(4096, 4096, 0.5, seed=0).pixels
        with OpenSlide(self.tissue_slide) as slide:
            size = np.minimum(slide.dimensions, TISSUE_PX)
            corner = (slide.dimensions - size) // 2
            return np.asarray(slide.read_region(corner.tolist(), 0, size.tolist()).convert("RGB"))

    def slides(self, tiles: int, mpp: float, codec: str = "jpeg-rgb", copies: int = 1) -> list[str]:
        """Square slides with room for `tiles` tiles. A copy has bytes added, so that it is no duplicate."""
        side = 16 * math.ceil(math.ceil(math.sqrt(tiles)) * round(TILE_UM / mpp) / 16)
        paths = [self.folder / f"{codec}-{mpp}-{tiles}-{copy}.svs" for copy in range(copies)]
        if not paths[0].exists():
            write_svs(paths[0], self.tissue, mpp, codec, size=(side, side))
        for copy, path in enumerate(paths):
            if not path.exists():
                shutil.copy(paths[0], path)
                with path.open("ab") as file:
                    file.write(bytes(copy))
        return [str(path) for path in paths]

    def run(self, name: str, streams: bool = False, **arguments: object) -> Any:
        """`streams` gives the contender the settings of a worker process: one thread for each stream."""
        command = [sys.executable, "-m", "benchmarks.contenders", name, json.dumps(arguments)]
        return last_json(command, ENVIRONMENT if streams else {})

    def slidewise(self, encoder: str, runs: dict[str, list[str]], **runtime: object) -> dict[str, Any]:
        return self.run("slidewise", encoder=encoder, runs=runs, stores=str(self.folder), device=self.device, **runtime)

    def lazyslide(self, warm_up: str, runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        script, arguments = (
            Path(__file__).with_name("lazyslide_runs.py"),
            {"device": self.device, "warm_up": warm_up, "runs": runs},
        )
        return last_json([str(PEERS / "bin/python"), "-P", str(script), json.dumps(arguments)], {})

    def slide2vec(self, encoder: str, warm_up: str, runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """`encoder` names a preset that timm builds unchanged."""
        preset = PRESETS[encoder.partition("@")[0]]
        arguments = {"architecture": preset.architecture, "options": preset.options, "device": self.device}
        script = Path(__file__).with_name("slide2vec_runs.py")
        given = json.dumps(arguments | {"warm_up": warm_up, "runs": runs})
        return last_json([str(SLIDE2VEC / "bin/python"), "-P", str(script), given], {})


def unpinned() -> dict[str, str]:
    """The environment. Some machines pin OpenBLAS to an old processor, which slows the peers and lowers the limit."""
    return {name: value for name, value in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}


def last_json(command: list[str], environment: dict[str, str]) -> Any:
    finished = subprocess.run(command, capture_output=True, text=True, env=unpinned() | environment)
    if finished.returncode:
        sys.exit(f"{' '.join(command[:4])} failed:\n{finished.stderr[-3000:]}")
    return json.loads(finished.stdout.splitlines()[-1])


def heading(title: str) -> None:
    print(f"\n{title}\n  {'':<58}{'tiles/s':>10}{'Slidewise':>11}", flush=True)


def line(name: str, rate: float, ours: float | None = None, as_share: bool = False) -> None:
    ratio = "" if ours is None else f"{ours / rate:.0%}" if as_share else f"{ours / rate:.2f}x"
    print(f"  {name:<58}{rate:>10,.1f}{ratio:>11}", flush=True)
