"""The one call behind `slidewise predict`."""

from collections.abc import Sequence
from pathlib import Path

from slidewise.engine.core.allocator import recycled_memory
from slidewise.engine.core.devices import choose_device
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import Runtime
from slidewise.engine.inputs.collect import Inputs
from slidewise.engine.pipeline.embedder import Embedder
from slidewise.engine.pipeline.report import Report
from slidewise.engine.store.store import Store
from slidewise.probes.dense.settings import SETTINGS
from slidewise.probes.predict.features import check_encoder, given_store, spec_for, tiling_for
from slidewise.probes.predict.folder import STORE, Folder, Predictions
from slidewise.probes.predict.outputs import Writer
from slidewise.probes.predict.settings import Reading
from slidewise.probes.predict.tiles import TileModel
from slidewise.probes.scoring.saved import load_model


def predict(
    run: str | Path,
    inputs: Inputs | Store,
    out: str | Path,
    reading: Reading = Reading(),
    runtime: Runtime = Runtime(),
    *,
    encoder: str | None = None,
    observer: Observer = Observer(),
) -> Predictions:
    """Apply the model saved in `run` to slides, folders of slides or patches, manifests, or one store.

    An input that fails is in the result; an error means that none could start. The same call resumes.
    """
    given = [inputs.root] if isinstance(inputs, Store) else [inputs] if isinstance(inputs, str | Path) else [*inputs]
    saved, out = load_model(run, encoder), user_path(out)
    store = inputs if isinstance(inputs, Store) else given_store(given)
    if saved.task in SETTINGS:
        from slidewise.probes.dense.predicting import predict_dense  # only these models need torchvision's detector

        if store:
            raise SlidewiseError(f"{store.root} is a store, and a model of `finetune` reads pixels: give the slides.")
        with recycled_memory():
            return predict_dense(saved, given, out, reading, runtime, observer)
    folder = Folder(out, saved, store.root if store else None)
    model = TileModel(saved, choose_device(runtime.device))
    refused = []
    if store is None:
        report, name = _embed(model, given, folder, reading, runtime, observer)
        store, refused = report.store, report.failed
    elif reading != Reading():
        raise SlidewiseError(f"{store.root} is a store, so the options about reading slides do not apply.")
    else:
        name = model.check(store)
    folder.claim()
    with recycled_memory():  # or each slide's pictures are faulted in anew
        found = Writer(model, store, name, out, observer, refused).run()
    folder.claim(found.warnings)
    return found


def _embed(
    model: TileModel,
    inputs: Sequence[str | Path],
    folder: Folder,
    reading: Reading,
    runtime: Runtime,
    observer: Observer,
) -> tuple[Report, str]:
    settings = tiling_for(model, reading)
    with Embedder(spec_for(model, reading.weights), runtime) as embedder:
        name = check_encoder(model, embedder)
        report = embedder.embed(
            *(inputs, folder.out / STORE, settings),
            slide_mpp=reading.slide_mpp,
            kind=reading.kind,
            masks=reading.masks,
            regions=reading.regions,
            region_classes=reading.region_classes,
            overwrite=reading.overwrite,
            observer=observer,
            skip=[folder.out],
        )
    return report, name
