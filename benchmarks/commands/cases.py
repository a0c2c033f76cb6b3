"""The table of cases. Functions are named, not imported, so that each process imports only what it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

ENCODER = {"encoder": "resnet18@random"}
BAGS = "{:,} bags of 20 to 180 tiles x 2,560"
PLAIN_LOOP, LAZYSLIDE = {"plain loop": "peers:embed"}, {"LazySlide": "lazyslide_runs:embed"}


@dataclass(frozen=True)
class Case:
    name: str
    command: str  # {given} is the input's folder
    call: str  # in calls.py
    input: str = ""  # in inputs.py
    counts: tuple[int, ...] = (1,)  # small and usual. With one count, the command has no input to grow
    usual: str = ""  # {:,} is the usual count
    options: Callable[[int], dict[str, Any]] = lambda count: {}  # for the command, the call and the peers alike
    peers: dict[str, str] = field(default_factory=dict)
    job: int = 10  # how many times the work grows on ten times the input

    @property
    def sizes(self) -> dict[str, int]:
        counts = [*self.counts, *(10 * usual for usual in self.counts[1:])]
        return dict(zip(("small", "usual", "tenfold"), counts, strict=False))


def embed(name: str, maker: str, counts: tuple[int, int], usual: str, peers: dict[str, str], **tiling: float) -> Case:
    command = "embed {given} --out {out}"
    return Case(f"embed-{name}", command, "embed", maker, counts, usual, lambda _: ENCODER | tiling, peers)


def export(to: str, peer: str = "h5py script", maker: str = "wide_tiles") -> Case:
    command, usual, peers = "export {given} --out {out}", "{:,} tiles x 2,560", {peer: f"peers:to_{to}"}
    return Case(f"export-{to}", command, "export", maker, (400, 2000), usual, lambda _: {"to": to}, peers)


def mil(target: str) -> Case:
    command = "mil {given} --labels {given}/" + target + ".csv --out {out}"
    options = {"folds": 3, "epochs": 1, "target": target}
    peers = {"plain CLAM": "peer_outcomes:mil"}
    return Case(f"mil-{target}", command, "mil_outcome", "outcome_bags", (18, 20), BAGS, lambda _: options, peers)


def probe(name: str, counts: tuple[int, int], peer: str, job: int = 10, **options: Any) -> Case:
    command = f"probe {name} {{given}} --labels {{given}}/labels.csv --examples 0 --out {{out}}"
    usual, peers = "{:,} tiles x 2,560, 24 classes", {peer: f"peer_probes:{name}"}
    return Case(f"probe-{name}", command, name, "wide_tiles", counts, usual, lambda _: options, peers, job)


def finetune(task: str, maker: str, counts: tuple[int, int], usual: str, a_step: int, **options: Any) -> Case:
    def chosen(count: int) -> dict[str, Any]:
        return ENCODER | {"steps": count // a_step, "batch": 4, "validations": 1} | options

    command, peers = f"finetune {task} {{given}} --out {{out}}", {"torch script": f"peer_training:{task}"}
    return Case(f"finetune-{task}", command, task, maker, counts, usual, chosen, peers)


# fmt: off
CASES = {case.name: case for case in (
    Case("inspect", "inspect {given}", "inspect", "tiny_slides", (1, 20), "{:,} tiny slides",
         peers={"OpenSlide script": "peers:inspect"}),
    embed("overlap", "odd_slide", (4, 40), "{:,} tiles of 320 px at 0.6 µm/px, overlapping by 80",
          PLAIN_LOOP | LAZYSLIDE, tile=320, mpp=0.6, overlap=80),
    embed("needles", "needles", (1, 2), "{:,} needle cores on 95% glass", PLAIN_LOOP | LAZYSLIDE),
    embed("tiny", "tiny_slides", (1, 4), "{:,} tiny slides", PLAIN_LOOP),
    embed("patches", "patches", (18, 45), "{:,} patches of 150 px", {"torchvision script": "peers:embed_patches"}),
    Case("embed-regions", "embed {given} --regions {given}/regions --out {out}", "embed_regions", "annotated_slides",
         (1, 6), "{:,} tiny slides, half of each annotated", lambda _: ENCODER, PLAIN_LOOP),
    Case("import", "import {given}/features --out {out} --name theirs", "import_features", "trident", (400, 2000),
         "{:,} tiles x 2,560, from TRIDENT", peers={"h5py script": "peers:import_features"}),
    Case("status", "status {given}", "status", "many_slides", (2, 300), "{:,} slides",
         peers={"h5py script": "peers:status"}),
    export("clam"),
    export("parquet"),
    export("stamp", maker="imported"),
    export("slides"),
    export("anndata", "anndata"),
    Case("export-tiles", "export {given}/store --out {out}", "export_tiles", "embedded", (1, 5),
         "{:,} tiny slides, 8 tiles of each", lambda _: {"to": "tiles", "per_slide": 8},
         {"OpenSlide script": "peers:to_tiles"}),
    probe("linear", (400, 500), "scikit-learn", fractions=[0.1, 0.7], draws=2),
    probe("svm", (100, 200), "scikit-learn", job=100, folds=3),
    probe("retrieval", (400, 1200), "FAISS", job=100),
    Case("probe-slides", "probe retrieval {given} --labels {given}/labels.csv --examples 0 --out {out}", "retrieval",
         "bags", (12, 15), BAGS, lambda _: {"level": "slide"}, {"NumPy script": "peer_probes:slide_retrieval"}),
    Case("probe-robustness", "probe robustness {given} --labels {given}/labels.csv --examples 0 --out {out}",
         "robustness", "tiles_at_sites", (600, 1200), "{:,} tiles x 2,560, 4 classes at 3 sites",
         peers={"FAISS and scikit-learn": "peer_probes:robustness"}, job=100),
    probe("tsne", (200, 400), "scikit-learn", points=4000),
    Case("mil", "mil {given} --labels {given}/labels.csv --out {out}", "mil", "bags", (12, 15),
         BAGS, lambda _: {"folds": 3, "epochs": 1}, {"plain CLAM": "peer_probes:mil"}),
    mil("survival"),
    mil("value"),
    Case("train", "train simclr {given} --out {out}", "train", "patches", (48, 64), "{:,} patches, views of 64 px",
         lambda _: ENCODER | {"epochs": 1, "batch": 16, "size": 64}, {"lightly": "peer_training:train"}),
    Case("preview", "preview simclr {given} --out {out}.png", "views", "tiny_slides", (1, 20), "{:,} tiny slides",
         peers={"lightly": "peer_training:views"}, job=1),
    Case("study", "study {given}/study.toml --out {out}", "study", "study", (18, 20), "{:,} patches, one run"),
    finetune("classify", "patches", (36, 45), "{:,} patches, 3 steps", 15),
    finetune("detect", "masked", (4, 5), "{:,} images, 1 step", 4, crop=128, slide_mpp=0.4),
    finetune("segment", "masked", (4, 5), "{:,} images, 2 steps", 2, crop=128, slide_mpp=0.4),
    Case("predict-bags", "predict {given}/run {given} --out {out}", "predict_bags", "bags_and_model", (12, 15),
         "{:,} bags, by three folds of CLAM", peers={"plain CLAM": "peer_probes:predict"}),
    Case("predict-labels", "predict {given}/run {given} --labels {given}/labels.csv --out {out}", "predict_labels",
         "bags_and_model", (12, 15), "{:,} bags of new patients, scored",
         peers={"plain CLAM": "peer_outcomes:predict_labels"}),
    Case("predict-tiles", "predict {given}/run {given} --out {out}", "predict_bags", "bags_and_probe", (12, 15),
         "{:,} bags, tile by tile, by a linear probe", peers={"NumPy script": "peer_probes:predict_tiles"}),
    Case("predict-regions", "predict {given}/run {given}/slides --out {out}", "predict_regions", "slide_and_unet",
         (300_000, 1_500_000), "{:,} pixels, by a U-Net", peers={"OpenSlide script": "peer_training:predict"}),
    Case("index", "index {given} --kind compressed --rebuild", "index", "indexed", (2000, 5000), "{:,} tiles x 1,280",
         peers={"FAISS": "peer_probes:index"}),
    Case("search", "search {given} --slide 00000 --at 0 0", "search", "indexed", (2000, 5000), "{:,} tiles x 1,280",
         peers={"FAISS": "peer_probes:search"}, job=3),
    Case("search-slides", "search {given} --slide 00000", "search_slides", "indexed", (2000, 5000),
         "{:,} tiles x 1,280", peers={"NumPy script": "peer_probes:search_slides"}),
    Case("search-image", "search {given}/store --image {given}/query.png", "search_image", "embedded", (1, 5),
         "{:,} tiny slides, without an index", peers={"torchvision script": "peers:search_image"}, job=1),
    Case("view", "view {given}", "view", "viewable", (2, 300), "{:,} slides, to every status and a picture"),
    Case("doctor", "doctor", "doctor"),
    Case("demo", "demo --out {out}", "demo", options=lambda _: ENCODER),
    Case("encoders", "encoders", "encoders"),
)}
# fmt: on
