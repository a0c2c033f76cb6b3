"""Every command on imported features gives what it gives on the same values as `embed` stored them."""

import json
import shutil

import numpy as np
import pytest
from bag_stores import read_csv
from conftest import needs
from stores import put, slide
from tool_files import write_clam, write_stamp, write_trident

from slidewise import viewer
from slidewise.engine import Settings, SlidewiseError, Store, embed, import_features
from slidewise.probes import evaluate, from_store
from slidewise.probes.mil import Mil, classify_slides
from slidewise.probes.predict import predict
from slidewise.probes.search import Archive, build_index

SIZE = (1024, 1024)
QUICK = Mil(folds=2, epochs=1)
# For each kind of import: the tool's folder, whether the slides are given, and whether the tiles get places.
KINDS = {
    "trident": ("job", False, True),
    "stamp": ("stamp-files", True, True),
    "tensors": ("features/pt_files", False, False),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory, embedder):
    """Twelve slides, embedded in float16 so that STAMP's files hold the very same values."""
    root = tmp_path_factory.mktemp("imported")
    for number in range(12):
        slide(root / f"slides/s{number}.svs", number)
    put(root / "labels.csv", "slide_id,case_id,label\n" + "".join(f"s{n},p{n},{'ab'[n % 2]}\n" for n in range(12)))
    for stored in embedder.embed(root / "slides", root / "native", Settings(dtype="float16")).store:
        write_trident(root / "job", stored.id, stored.rows[:], stored.coords, SIZE)
        write_clam(root, stored.id, stored.rows[:], stored.coords, SIZE)
        write_stamp(root / "stamp-files", stored.id, stored.rows[:], stored.coords * 0.5, 128.0)
    for kind, (folder, with_slides, _) in KINDS.items():
        report = import_features(root / folder, root / kind, "theirs", slides=root / "slides" if with_slides else None)
        assert not report.failed
    return root


def learn(root, kind):
    """The scores of `mil` and of the linear probe, and what their saved models say of every slide."""
    labels = root / "labels.csv"
    rows = classify_slides(root / kind, labels, root / f"{kind}-mil", QUICK, examples=1).rows
    evaluate(from_store(root / kind, labels), root / f"{kind}-linear", ["linear"], examples=1)
    found = {"mil": [(row.metric, repr(row.value)) for row in rows]}
    for run in ("mil", "linear"):
        predict(root / f"{kind}-{run}", root / kind, root / f"{kind}-{run}-predicted")
        found[f"{run} predictions"] = read_csv(root / f"{kind}-{run}-predicted/predictions.csv")
    return found


@pytest.fixture(scope="module")
def natively(root):
    return learn(root, "native")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_same_scores_and_predictions(root, natively, kind):
    assert learn(root, kind) == natively
    for run in ("mil", "linear"):
        ours, theirs = (root / f"{each}-{run}-predicted/geojson/s3.geojson" for each in ("native", kind))
        assert theirs.read_text() == ours.read_text() if KINDS[kind][2] else not theirs.exists()

    with pytest.raises(SlidewiseError, match="imported from another tool"):
        predict(root / f"{kind}-mil", root / "slides", root / "refused")
    for run, store in ((kind, "native"), ("native", kind), (kind, "stamp" if kind == "trident" else "trident")):
        with pytest.raises(SlidewiseError, match="does not hold the features"):
            predict(root / f"{run}-mil", root / store, root / "refused")


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_search_hits(root, kind):
    needs("faiss")
    build_index(root / kind)
    ours, theirs = Archive(root / "native"), Archive(root / kind)
    vector = Store(root / "native")["s0"].rows[[2]][0]
    x, y = Store(root / "native")["s0"].coords[2].tolist()

    def answer(hits, placed=KINDS[kind][2]):
        return [(hit.slide, hit.row, round(hit.score, 5), placed and (hit.x, hit.y)) for hit in hits]

    assert answer(theirs.like_vector(vector)) == answer(ours.like_vector(vector))
    assert answer(theirs.similar_slides("s0")) == answer(ours.similar_slides("s0"))
    if KINDS[kind][2]:
        assert answer(theirs.at("s0", x, y, exclude="slide")) == answer(ours.at("s0", x, y, exclude="slide"))
    else:
        with pytest.raises(SlidewiseError, match="without coordinates"):
            theirs.at("s0", x, y)
    with pytest.raises(SlidewiseError, match="imported from another tool"):
        theirs.like_image(np.zeros((8, 8, 3), np.uint8))


@pytest.mark.parametrize("kind", KINDS)
def test_the_viewer_shows_what_there_is(root, kind):
    needs("fastapi")
    _, with_slides, placed = KINDS[kind]
    with viewer.serve(root / kind) as address, needs("httpx").Client(base_url=address, trust_env=False) as client:
        shown = client.get("api/slide", params={"slide": "s0"}).json()
        coords = client.get("api/coords", params={"slide": "s0", "version": shown["version"]})
    if not placed:
        assert "without coordinates" in shown["problem"] and coords.status_code == 409
        return
    assert np.array_equal(np.frombuffer(coords.content, "<f4").reshape(-1, 2), Store(root / "native")["s0"].coords)
    assert (shown["size"], shown["tile"]) == ([1024, 1024], [256, 256])
    assert shown["problem"] is None if with_slides else "with --slides" in shown["problem"]


def test_embed_does_not_add_to_imported_features(root):
    with pytest.raises(SlidewiseError, match="imported from another tool"):
        embed(root / "slides", root / "trident")


def test_tiles_are_labelled_and_compared_only_by_known_places(root, tmp_path):
    square = {"type": "Polygon", "coordinates": [[[0, 0], [1024, 0], [1024, 512], [0, 512], [0, 0]]]}
    region = {"type": "Feature", "geometry": square, "properties": {"classification": {"name": "upper"}}}
    folder = put(tmp_path / "annotations/s0.geojson", json.dumps([region])).parent
    ours, theirs = (from_store(root / kind, annotations=folder) for kind in ("native", "stamp"))
    assert np.array_equal(ours.places.table, theirs.places.table) and len(ours)
    with pytest.raises(SlidewiseError, match="without coordinates"):
        from_store(root / "tensors", annotations=folder)

    both = shutil.copytree(root / "trident", tmp_path / "both")
    for stored in Store(root / "native"):  # other values, in another order
        write_trident(tmp_path / "job", stored.id, -stored.rows[:][::-1], stored.coords[::-1])
    import_features(tmp_path / "job", both, "negated")
    features = from_store(both).features
    assert np.array_equal(features["negated"][:], -features["theirs"][:])
    import_features(root / "features/pt_files", both, "bare")
    with pytest.raises(SlidewiseError, match="cannot be matched"):
        from_store(both)
