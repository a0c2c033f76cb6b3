"""The calls that a worker process answers. Torch is imported only by those that need it."""

import gc
from typing import TYPE_CHECKING

from slidewise.engine.core.settings import Precision, Runtime
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.survey import Survey, survey
from slidewise.engine.pipeline.task import Loaded, OnProgress, Outcome, Request, Task

if TYPE_CHECKING:
    from slidewise.engine.pipeline.runner import Runner


class Service:
    def load(self, specs: list[str], runtime: Runtime, _: OnProgress) -> Loaded:
        """Load the encoders, which is all that a run with nothing left to do needs."""
        gc.disable()  # imports make many objects and no garbage
        import torch

        from slidewise.engine.core.devices import usable_gpus
        from slidewise.engine.encoders.load import load_encoders
        from slidewise.engine.pipeline.decoders import LIBRARY_DECODERS
        from slidewise.engine.pipeline.job import encoder_identity

        torch.set_num_threads(1)  # each stream has one core
        gpus = usable_gpus(runtime.device)
        if runtime.decoder in LIBRARY_DECODERS:
            LIBRARY_DECODERS[runtime.decoder].library()
        self.runtime, self.device = runtime, torch.device("cuda:0" if gpus else "cpu")
        self.encoders = load_encoders(specs)
        gc.freeze()
        gc.enable()
        return Loaded({name: encoder_identity(e) for name, e in self.encoders.items()}, self.device.type, gpus)

    def start(self, threads: int, _: OnProgress) -> None:
        """Tune the encoders for the device."""
        from slidewise.engine.pipeline.choose import DecoderChooser
        from slidewise.engine.pipeline.cpu import CpuRunner

        encoders, runtime = list(self.encoders.values()), self.runtime
        if self.device.type == "cuda":
            from slidewise.engine.pipeline.cuda import CudaRunner

            self.runner: Runner = CudaRunner(encoders, threads, self.device, runtime.batch, runtime.compile)
        else:
            self.runner = CpuRunner(encoders, threads, runtime.batch)
        self.chooser = DecoderChooser(runtime.decoder, self.runner)

    def prepare(self, precision: Precision, _: OnProgress) -> None:
        self.runner.prepare(precision)

    def embed(self, task: Task, on_progress: OnProgress) -> Outcome:
        from slidewise.engine.pipeline.job import Job

        return Job(task, self.encoders, self.runner, self.chooser, on_progress).run()

    def places(self, source: Source, request: Request, on_progress: OnProgress) -> object:
        from slidewise.engine.training.data.places import find_places

        return find_places(source, request.settings, request.slide_mpp, lambda: on_progress(0, 0))

    def survey(self, source: Source, request: Request, _: OnProgress) -> Survey:
        return survey(source, request.settings, request.slide_mpp)
