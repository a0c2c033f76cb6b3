"""Each command's Python call. Like a user's script, each imports only what it needs."""

import atexit
import json
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from slidewise import engine, probes

engine.allow_memory_recycling()  # as the commands do


def inspect(given: Path, out: Path) -> None:
    assert not any(survey.problem for survey in engine.inspect(given))


@cache
def embedder(encoder: str) -> "engine.Embedder":
    """Kept open between calls, as the peers keep their model."""
    atexit.register((opened := engine.Embedder(encoder)).close)
    return opened


def embed(given: Path, out: Path, encoder: str, **tiling: Any) -> None:
    assert not embedder(encoder).embed(given, out, engine.Settings(**tiling)).failed


def embed_regions(given: Path, out: Path, encoder: str) -> None:
    assert not embedder(encoder).embed(given, out, regions=given / "regions").failed


def import_features(given: Path, out: Path) -> None:
    assert not engine.import_features(given / "features", out, "theirs").failed


def status(given: Path, out: Path) -> None:
    engine.Store(given).status()


def export(given: Path, out: Path, to: Any) -> None:
    engine.export(given, to, out)


def export_tiles(given: Path, out: Path, to: Any, per_slide: int) -> None:
    engine.export(given / "store", to, out, per_slide=per_slide)


def probe(kind: Any, given: Path, out: Path, **options: Any) -> None:
    probes.evaluate(probes.from_store(given, given / "labels.csv"), out, [kind(**options)], examples=0)


linear, svm, retrieval, robustness, tsne = (
    partial(probe, kind) for kind in (probes.Linear, probes.Svm, probes.Retrieval, probes.Robustness, probes.Tsne)
)


def mil(given: Path, out: Path, table: str = "labels", **options: Any) -> None:
    from slidewise.probes.mil import Mil, classify_slides

    classify_slides(given, given / f"{table}.csv", out, Mil(**options))


def mil_outcome(given: Path, out: Path, **options: Any) -> None:
    mil(given, out, options["target"], **options)


def train(given: Path, out: Path, encoder: str, **options: Any) -> None:
    engine.train(given, out, encoder, engine.Training("simclr", **options))


def views(given: Path, out: Path) -> None:
    from slidewise.engine.training.data.gallery import show_views
    from slidewise.engine.training.settings import views_of

    show_views(given, out.with_suffix(".png"), views_of("simclr", 224, 0, None))


def study(given: Path, out: Path) -> None:
    probes.run_study(given / "study.toml", out)


def finetune(task: Any, given: Path, out: Path, encoder: str, **options: Any) -> None:
    from slidewise.probes.dense import finetuning, settings

    finetuning.finetune(task, given, encoder, out, settings.SETTINGS[task](**options))


classify, detect, segment = (partial(finetune, task) for task in ("classify", "detect", "segment"))


def predict(inputs: str, given: Path, out: Path, **options: Any) -> None:
    from slidewise.probes import predict

    assert not predict.predict(given / "run", given / inputs, out, **options).failed


predict_bags, predict_regions = partial(predict, "."), partial(predict, "slides")


def predict_labels(given: Path, out: Path) -> None:
    predict_bags(given, out, labels=given / "labels.csv")


def index(given: Path, out: Path) -> None:
    from slidewise.probes.search import Indexing, build_index

    build_index(given, settings=Indexing("compressed", rebuild=True))


def search(given: Path, out: Path) -> None:
    from slidewise.probes.search import Archive

    assert Archive(given).at("00000", 0, 0)


def search_slides(given: Path, out: Path) -> None:
    from slidewise.probes.search import Archive

    assert Archive(given).similar_slides("00000")


def search_image(given: Path, out: Path) -> None:
    from slidewise.probes.search import Archive

    assert Archive(given / "store").like_image(given / "query.png")


def browse(address: str) -> None:
    """What the page asks of the server when it opens a slide."""

    def get(path: str) -> bytes:
        with build_opener(ProxyHandler({})).open(address + path) as answer:
            return answer.read()

    for path in ("", "api/store", "api/status"):
        get(path)
    get(f"api/square?slide=0&version={json.loads(get('api/slide?slide=0'))['version']}&halvings=3&column=0&row=0")


def view(given: Path, out: Path) -> None:
    from slidewise.viewer import serve

    with serve(given) as address:
        browse(address)


def doctor(given: Path, out: Path) -> None:
    from slidewise.engine.doctor import run_checks
    from slidewise.probes.solvers import trials

    assert all(check.verdict != "FAILED" for check in (*run_checks(), *trials.run_checks()))


def demo(given: Path, out: Path, encoder: str) -> None:
    from slidewise.probes.demo import run_demo

    run_demo(out, encoder, engine.Observer())


def encoders(given: Path, out: Path) -> None:
    from slidewise.engine.encoders.presets import PRESETS

    assert PRESETS
