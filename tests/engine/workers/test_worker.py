"""Which decoder a GPU's worker restarts with. A stand-in plays the process, since no GPU decoder runs here."""

from concurrent.futures import Future
from pathlib import Path

import pytest

from slidewise.engine import Runtime, Settings, SlidewiseError
from slidewise.engine.core.progress import Observer
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.progress import Progress
from slidewise.engine.pipeline.report import Report
from slidewise.engine.pipeline.task import Loaded, Outcome, Request, Task
from slidewise.engine.workers import worker
from slidewise.engine.workers.dispatch import dispatch
from slidewise.engine.workers.process import ProcessDiedError


class GpuProcess:
    """Is given the decoders that crash on a slide, and answers with the one that read it."""

    death = None

    def __init__(self, *_):
        pass

    def submit(self, method, *arguments, on_progress=None):
        future = Future()
        if method == "load":
            self.decoder = arguments[1].decoder
            future.set_result(Loaded({}, "cuda", 1))
        elif method == "embed" and self.decoder in arguments[0]:
            self.death = "crashed (SIGSEGV)"
            future.set_exception(ProcessDiedError(self.death))
        else:
            future.set_result(self.decoder)
        return future


@pytest.fixture
def reader(monkeypatch):
    def start(decoder):
        local = worker.LocalWorker(["encoder"], Runtime(decoder=decoder), 1)
        return lambda *crashing: local.isolated("embed", crashing, on_progress=print)

    monkeypatch.setattr(worker, "Process", GpuProcess)
    return start


def test_the_cpu_decoder_takes_over_from_a_library_that_crashes(reader):
    read = reader("auto")
    assert [read(), read("auto"), read()] == ["auto", "cpu", "cpu"]


def test_the_user_hears_of_the_switch_once(monkeypatch):
    class CrashingProcess(GpuProcess):
        def submit(self, method, *arguments, on_progress=None):
            if method != "embed" or self.decoder == "auto":
                return super().submit(method, *([["auto"]] if method == "embed" else arguments))
            (future := Future()).set_result(Outcome("done"))
            return future

    monkeypatch.setattr(worker, "Process", CrashingProcess)
    local, observer, notes = worker.LocalWorker(["encoder"], Runtime(), 1), Observer(), []
    observer.note = notes.append
    tasks = [Task(Source(name, Path(__file__)), Request(Settings()), None, [], "", None) for name in "abc"]
    progress = Progress(tasks, Report(None, "cuda"), observer)
    for event in dispatch(tasks, [local], local.load()):
        progress.add(event)
    (note,) = notes
    assert "crashed (SIGSEGV). That worker uses the CPU decoder from now on" in note


@pytest.mark.parametrize(("asked", "crashing"), [("auto", ["auto", "cpu"]), ("cucim", ["cucim"])])
def test_the_decoder_stays_if_it_was_named_or_is_not_to_blame(reader, asked, crashing):
    read = reader(asked)
    with pytest.raises(SlidewiseError, match="SIGSEGV"):
        read(*crashing)
    assert read() == asked
