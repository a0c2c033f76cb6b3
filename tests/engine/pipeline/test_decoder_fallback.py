"""Which decoder a GPU's worker restarts with. A stand-in plays the process, since no GPU decoder runs here."""

from pathlib import Path

import pytest

from slidewise.engine import Runtime, Settings
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline import service
from slidewise.engine.pipeline.task import Loaded, Outcome, Request, Task
from slidewise.engine.pipeline.workers import EmbeddingWorker
from slidewise.engine.workers.process import ProcessDiedError


class GpuProcess:
    """A slide's id names the decoders that crash on it. The outcome's reason is the decoder that read it."""

    death = None

    def call(self, function, *arguments, **_):
        if function is service.load:
            self.decoder = arguments[1].decoder
            return Loaded({}, "cuda", 1)
        if function is service.embed and self.decoder in arguments[0].source.id:
            self.death = "crashed (SIGSEGV)"
            raise ProcessDiedError(self.death)
        return Outcome("done", self.decoder)

    def successor(self):
        return GpuProcess()


def embed(decoder, *slides):
    worker = EmbeddingWorker(GpuProcess(), ["encoder"], Runtime(decoder=decoder), 1)
    tasks = [Task(Source(name, Path(__file__)), Request(Settings()), None, [], "", None) for name in slides]
    return [worker.embed(task, print) for task in tasks]


def test_the_cpu_decoder_takes_over_from_a_library_that_crashes():
    assert [outcome.reason for outcome in embed("auto", "sound", "auto", "sound")] == ["auto", "cpu", "cpu"]


def test_the_user_hears_of_the_switch_once():
    (note,) = filter(None, (outcome.note for outcome in embed("auto", "auto", "auto", "auto")))
    assert "crashed (SIGSEGV). That worker uses the CPU decoder from now on" in note


@pytest.mark.parametrize(("asked", "crashing"), [("auto", "auto and cpu"), ("cucim", "cucim")])
def test_the_decoder_stays_if_it_was_named_or_is_not_to_blame(asked, crashing):
    failed, next_one = embed(asked, crashing, "sound")
    assert (failed.status, failed.reason) == ("failed", "the process that read it crashed (SIGSEGV)")
    assert next_one.reason == asked
