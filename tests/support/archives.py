"""Small archives, real faults and a store's whole content: for the survival tests and `benchmarks.archive`."""

import os
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np

from slidewise.engine.sample.kidney import draw_kidney
from slidewise.engine.slides.svs import write_svs

PATIENCE_S = 120


def write_archive(folder, count, side=768):
    """Slides `0000.svs` and on, each with pixels of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    pixels = draw_kidney(side, side, 0.5, seed=0).pixels
    for index in range(count):
        shifted = np.roll(pixels, divmod(index, 64), (0, 1))
        write_svs(folder / f"{index:04}.svs", shifted, 0.5, downsamples=(1, 4))
    return folder


def content(store):
    """Every file below `store`, hidden ones too: its bytes, or a feature file's arrays and attributes."""
    files = (path for path in sorted(store.rglob("*")) if path.is_file())
    return {str(p.relative_to(store)): hdf5_content(p) if p.suffix == ".h5" else p.read_bytes() for p in files}


def hdf5_content(path):
    with h5py.File(path, locking=False) as file:
        arrays = {name: (array.shape, array[()].tobytes(), dict(array.attrs)) for name, array in file.items()}
        return arrays, dict(file.attrs)


def differences(store, clean):
    """The names of the files that are missing, stray or different."""
    ours, theirs = content(store), content(clean)
    return sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))


def finished(store):
    return len(list(store.glob("*/*.h5")))


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)


def group_members(leader):
    """The living processes of a job."""
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
            members += [int(stat.parent.name)] * (int(group) == leader and state != "Z")
    return members


@contextmanager
def job(command, **options):
    """A command in a process group of its own, of which nothing outlives the block."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0, **options
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)


def kill_at_random(command, store, rng, most_slides):
    """`kill -9` the parent, or the whole job, shortly after some more slides are done. True if it still ran."""
    more = rng.randint(0, most_slides)  # none: at any moment of start-up
    goal = finished(store) + more
    with job(command) as process:
        wait_until(lambda: finished(store) >= goal or process.poll() is not None, "slides to be finished")
        time.sleep(rng.uniform(0, 0.03 if more else 2.5))
        if process.poll() is None:
            rng.choice([os.kill, os.killpg])(process.pid, 9)
        wait_until(lambda: not group_members(process.pid), "the worker to end")
        return process.wait() == -9


def can_unshare(*flags):
    with suppress(FileNotFoundError):
        return subprocess.run(["unshare", "--map-root-user", *flags, "true"], capture_output=True).returncode == 0
    return False


def with_tmpfs(command, folder, size, then="true"):
    """`command` with a file system of its own at `folder`, which only it and the shell command `then` can see."""
    mount = shlex.join(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", str(folder)])
    script = f'{mount} || exit 99; "$@"; status=$?; {then}; exit $status'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *command]


def fill_disk(command, disk, size, kept):
    """Run `command`, which writes to `disk`/store, until `size` bytes are used up. `kept` gets what it left."""
    disk.mkdir()
    then = shlex.join(["cp", "-a", str(disk / "store"), str(kept)])
    return subprocess.run(with_tmpfs(command, disk, size, then), capture_output=True, text=True, timeout=PATIENCE_S)


def with_few_files(command):
    return ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *command]


class Faults:
    """Orders for `faults/sitecustomize.py`, obeyed by processes that have `environment`."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.variables = {"TEST_FAULTS": str(folder), "PYTHONPATH": str(Path(__file__).with_name("faults"))}
        self.environment = os.environ | self.variables

    def order(self, *orders):
        """Each is SLIDE.FAULT or all.FAULT. Earlier orders are lifted."""
        for path in sorted(self.folder.iterdir(), key=lambda path: path.suffix == ".reached"):
            path.unlink()
        for order in orders:
            (self.folder / order).touch()

    def wait(self, processes=1):
        wait_until(lambda: len(list(self.folder.glob("*.reached"))) >= processes, "the fault to be reached")

    def refuses_locks(self):
        self.order("all.nolocks")
        attempt = [sys.executable, "-c", "import fcntl; fcntl.flock(open('/dev/null'), fcntl.LOCK_SH)"]
        return (
            "No locks available" in subprocess.run(attempt, env=self.environment, capture_output=True, text=True).stderr
        )
