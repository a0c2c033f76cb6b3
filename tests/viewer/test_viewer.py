"""The viewer's server, over real HTTP on loopback."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue
from urllib.parse import urlsplit

import h5py
import numpy as np
import pytest
import slide_files as files
import stores
import torch
from archives import Faults
from bag_stores import save_model
from conftest import command, needs
from feature_files import put_slide
from PIL import Image, ImageCms
from scipy.special import softmax
from sklearn.decomposition import PCA

from slidewise import viewer
from slidewise.engine import Observer, Settings, SlidewiseError, Store
from slidewise.engine.slides.supervised import MAX_OPEN, SlideReader
from slidewise.probes.cohort.dataset import FittedOn
from slidewise.probes.mil.models import Ensemble, build
from slidewise.probes.mil.settings import Mil
from slidewise.probes.predict.tiles import TileModel
from slidewise.probes.scoring.saved import SavedModel
from slidewise.probes.search import build_index
from slidewise.viewer import neighbours

httpx = needs("httpx")
needs("fastapi")

ODD = os.fsdecode(b"cases/<b>caf\xe9 & #1")  # not UTF-8
ODD_SHOWN = "cases/<b>caf\\udce9 & #1"


class Client(httpx.Client):
    def api(self, route, slide=None, **more):
        if slide is not None:
            known = self.get("api/slide", params={"slide": slide}).json()
            more = {"slide": slide, "version": known.get("version", ""), **more}
        return self.get(f"api/{route}", params=more)

    def square(self, slide, halvings=0, column=0, row=0, **more):
        return self.api("square", slide, halvings=halvings, column=column, row=row, **more)


@contextmanager
def visiting(store, **options):
    with viewer.serve(store, **options) as address, Client(base_url=address, trust_env=False) as client:
        yield client


def numbers(response):
    return np.frombuffer(response.content, "<f4").reshape(-1, json.loads(response.headers["x-about"])["columns"])


def picture(response):
    return np.asarray(Image.open(io.BytesIO(response.content)))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def store(tmp_path_factory, embedder):
    folder = tmp_path_factory.mktemp("viewer")
    for variant, name in enumerate(["a", "b", "c"]):
        stores.slide(folder / f"{name}.svs", variant)
    stores.slide(folder / "glass.svs", "glass")
    stores.put(folder / "broken.svs", "no slide")
    rows = "a.svs,P1\nb.svs,P1\nc.svs,P2\nglass.svs,P3\nbroken.svs,P4\n"
    embedder.embed(stores.put(folder / "manifest.csv", f"path,patient_id\n{rows}"), folder / "store")
    stores.slide(folder / "more" / f"{ODD}.svs", 3)
    return embedder.embed(folder / "more", folder / "store").store


@pytest.fixture(scope="module")
def client(store):
    with visiting(store) as client:
        yield client


def test_every_route_needs_the_token_and_a_loopback_host(store, client):
    from slidewise.viewer.app import create_app, page_files
    from slidewise.viewer.catalog import Catalog

    address = urlsplit(str(client.base_url))
    token = address.path.strip("/")
    assert address.hostname == "127.0.0.1" and len(token) == 32
    paths = [route.path for route in create_app(Catalog(store), None).routes] + [f"/{name}" for name in page_files()]
    assert {"/", "/api/square", "/leaflet.js"} <= set(paths)
    for path in paths:
        for wrong in ("", "/", f"/{token[:-1]}", f"/{token}0", "/é"):
            refused = client.get(f"http://{address.netloc}{wrong}{path}")
            assert refused.status_code == 403 and token not in refused.text
        assert client.get(path, headers={"host": "slides.example"}).status_code == 403
    for host, status in {"localhost:1": 200, "[::1]:80": 200, "localhost.example": 403, "127.0.0.1:1@x": 403}.items():
        assert client.get("", headers={"host": host}).status_code == status
    assert client.get(f"http://{address.netloc}/{token}", follow_redirects=True).url == client.base_url


def test_nothing_may_be_cached_or_loaded_from_elsewhere(client):
    for response in (client.get(""), client.square("a"), client.get("none"), client.get("", headers={"host": "x"})):
        assert (response.headers["cache-control"], response.headers["referrer-policy"]) == ("no-store", "no-referrer")
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy and "http" not in policy
    assert {client.get(name).status_code for name in ("docs", "redoc", "openapi.json")} == {404}


def test_a_request_names_no_file(store, client):
    source = store.record("a").source
    for name in (source, source.removesuffix(".svs"), "../records/a", "./a", "a.h5", "A", "", "a\0"):
        assert client.get("api/slide", params={"slide": name}).status_code == 404
    assert {client.get(name).status_code for name in ("..%2Fapp.py", "app.py", "static/main.js")} == {404}
    assert {client.square("a", **bad).status_code for bad in ({"halvings": 99}, {"row": -1}, {"column": "x"})} == {422}
    assert client.api("thumbnail", "a", x=1, y=1).status_code == client.api("model", "a", name="x").status_code == 404
    assert (picture(client.square("a", 20, 2**31 - 1)) == 255).all()


def test_fastapi_reports_to_no_telemetry_provider(store, monkeypatch):
    trace, asked = pytest.importorskip("opentelemetry.trace"), []

    class Provider(trace.TracerProvider):
        def get_tracer(self, *names, **_):
            asked.append(names)
            return trace.NoOpTracer()

    monkeypatch.setattr(trace, "_TRACER_PROVIDER", Provider())
    with visiting(store) as client:
        assert client.square("a").status_code == 200
    assert not asked
    monkeypatch.setattr("slidewise.viewer.app.NO_TELEMETRY", {})
    with visiting(store) as client:
        client.square("a")
    assert asked, "by default it would have"


def test_the_list_gives_each_status_and_reason(store, client):
    listed = {name: rest for name, *rest in client.api("status").json()}
    assert list(listed) == client.api("store").json()["ids"] == ["a", "b", "broken", "c", ODD_SHOWN, "glass"]
    assert listed["a"] == ["done", len(store["a"]), "P1", "", ""]
    assert listed["glass"] == ["empty", 0, "P3", "no tissue was found", ""]
    assert listed["broken"][0] == "failed" and listed["broken"][3] in client.api("slide", "broken").json()["problem"]
    assert client.square("broken").status_code == client.api("coords", "glass").status_code == 409
    assert client.api("slide", "glass").json()["mpp"] == [0.5, 0.5]
    assert (picture(client.square("glass")) == 243).all()
    assert (numbers(client.api("coords", ODD_SHOWN)) == store[ODD].coords).all()


def test_squares_and_thumbnails_show_the_slide(store, client):
    whole, (x, y) = files.openslide_levels(store.record("b").source)[0], store["b"].coords[3].tolist()
    assert files.difference(picture(client.square("b", 0, 1, 0)), whole[:512, 512:]).mean() < 3
    assert files.difference(picture(client.square("b", 1)), files.reduced(whole, 2)).mean() < 3
    assert files.difference(picture(client.api("thumbnail", "b", x=x, y=y)), files.squares(whole)(x, y)).mean() < 3


def test_labels_and_macro_images_are_never_drawn(tmp_path, embedder):
    pixels, blue = stores.pixels(0), np.full((256, 256, 3), (0, 0, 255), np.uint8)
    base = pixels, {"tile": (256, 256), "description": "Aperio |MPP = 0.5"}
    others = [(blue, {"description": f"Aperio\n{name} 256x256", "subfiletype": 1}) for name in ("label", "macro")]
    path = files.write_pages(tmp_path / "a.svs", base, *others)
    with visiting(embedder.embed(path, tmp_path / "store").store) as client:
        for halvings in range(2, 6):
            side = 1024 >> halvings
            shown = picture(client.square("a", halvings))[:side, :side]
            assert files.difference(shown, files.reduced(pixels, 2**halvings)).mean() < 8


@pytest.mark.parametrize("icc", [False, True])
def test_colour_is_as_it_was_embedded(tmp_path, embedder, icc):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    path = files.write_tiff(tmp_path / "a.tif", stores.pixels(0), iccprofile=red_for_blue)
    with visiting(embedder.embed(path, tmp_path / "store", Settings(icc=icc)).store) as client:
        expected = stores.pixels(0)[:512, :512, :: -1 if icc else 1]
        assert files.difference(picture(client.square("a")), expected).mean() < 3


def test_a_moved_or_changed_slide_is_never_shown(tmp_path, embedder):
    path = stores.slide(tmp_path / "here" / "a.svs")
    store = embedder.embed(path, tmp_path / "store").store
    with visiting(store) as client:
        first, version = client.square("a").content, client.api("slide", "a").json()["version"]
        x, y = store["a"].coords[0].tolist()
        stores.slide(path, 1)  # in place, under the handle that is open
        for response in (client.square("a"), client.api("thumbnail", "a", x=x, y=y), client.api("slide", "a")):
            assert "has changed since it was embedded" in response.json()["problem"]
        assert client.api("slide", "a").json()["size"] == [1024, 1024] and client.api("coords", "a").is_success
        assert "has changed since it was embedded" in client.api("search", "a", x=x, y=y).json()["notes"][-1]
        embedder.embed(path, store.root)
        assert "out of date" in client.square("a").json()["problem"]

        stores.slide(path)
        shutil.move(path.parent, tmp_path / "there")
        embedder.embed(tmp_path / "there", store.root)
        assert client.square("a").content == first
        shutil.move(tmp_path / "there", path.parent)
        assert "no longer at" in client.square("a").json()["problem"]

        embedder.embed(stores.slide(path, 2), store.root, overwrite=True)
        assert "embedded again" in client.square("a", version=version).json()["problem"]
        assert picture(client.square("a")).shape == (512, 512, 3) and client.square("a").content != first


def test_only_a_few_slides_stay_open(store, tmp_path):
    with SlideReader() as reader:
        for number in range(MAX_OPEN + 2):
            reader.open(shutil.copy(store.record("a").source, tmp_path / f"{number}.svs"))
        links = Path(f"/proc/{reader.worker.process.pid}/fd").iterdir()
        assert len({link.resolve() for link in links if link.resolve().suffix == ".svs"}) == MAX_OPEN


def test_a_slide_that_crashes_its_decoder_does_not_end_the_viewer(store, client, tmp_path, monkeypatch):
    expected = client.square("a").content
    faults = Faults(tmp_path / "faults")
    for name, value in faults.variables.items():
        monkeypatch.setenv(name, value)
    with visiting(store) as visitor:
        visitor.timeout = 60
        assert visitor.square("b").is_success
        faults.order("b.segfault")
        assert "cannot be shown: the process that read it crashed (SIGSEGV)" in visitor.square("b", 1).json()["problem"]
        assert visitor.square("a").content == expected


def test_components_are_those_of_the_whole_store(store, client):
    rows = unit(np.concatenate([slide.features for slide in store]))
    expected = PCA(3, svd_solver="full").fit(rows)
    responses = [client.api("components", name) for name in ("a", "b", "c", ODD_SHOWN)]
    shown = np.concatenate(list(map(numbers, responses)))
    for ours, theirs in zip(shown.T, expected.transform(rows).T, strict=True):
        inside = (ours > 0) & (ours < 1)
        assert inside.mean() > 0.85 and abs(np.corrcoef(ours[inside], theirs[inside])[0, 1]) > 0.999
    shares = json.loads(responses[0].headers["x-about"])["shares"]
    assert np.allclose(shares, expected.explained_variance_ratio_, atol=1e-3)
    with visiting(store) as again:
        assert again.api("components", "c").content == responses[2].content


def test_similarity_has_one_scale_on_every_slide(store, client):
    (x, y), query = store["a"].coords[2].tolist(), unit(store["a"].features[2])
    responses = {name: client.api("similarity", name, origin="a", x=x, y=y) for name in "ab"}
    for name, response in responses.items():
        assert np.allclose(numbers(response)[:, 0], unit(store[name].features) @ query, atol=1e-5)
    assert responses["a"].headers["x-about"] == responses["b"].headers["x-about"]


def test_search_with_and_without_an_index(store, tmp_path, monkeypatch):
    store = Store(shutil.copytree(store.root, tmp_path / "store"))
    (x, y), query = store["a"].coords[2].tolist(), unit(store["a"].features[2])
    scores = np.sort(np.concatenate([unit(slide.features) @ query for slide in store]))[::-1]
    with visiting(store) as client:
        found = client.api("search", "a", x=x, y=y).json()
        assert np.allclose([hit["score"] for hit in found["tiles"]], scores[1:25], atol=1e-5)
        assert "No index holds 4 slide(s)" in found["notes"][0] and len(found["slides"]) == 3
        monkeypatch.setattr(neighbours, "MAX_VALUES", 10)
        assert "Run `slidewise index`" in client.api("search", "a", x=x, y=y).json()["notes"][0]

        build_index(store)
        assert client.api("search", "a", x=x, y=y).json() == found | {"notes": []}
        others = client.api("search", "a", x=x, y=y, exclude="patient").json()
        assert {hit["slide"] for hit in others["tiles"]} == {"c", ODD_SHOWN}
        assert "1 slide(s) among the hits have no recorded patient" in others["notes"][0]
        x, y = store[ODD].coords[0].tolist()
        unknown = client.api("search", ODD_SHOWN, x=x, y=y, exclude="patient").json()
        assert not unknown["tiles"] and "does not know the patient" in unknown["notes"][0]


def test_models_give_classes_and_attention(store, tmp_path):
    slide, settings = store["a"], Mil(model="clam-mb")
    width, fitted = slide.features.shape[1], FittedOn.of(slide)
    weights = torch.randn(3, width, generator=torch.manual_seed(0))
    tensors = {"centre": torch.zeros(width), "weights": weights, "bias": torch.arange(3.0)}
    save_model(tmp_path / "probe", SavedModel("linear", store.encoders[0], tuple("xyz"), tensors, {}, fitted))
    tensors = Ensemble([build(width, 2, settings)], settings).tensors()
    details = {"settings": asdict(settings), "seen": [slide.provenance["fingerprint"]]}
    save_model(tmp_path / "mil", SavedModel("mil", store.encoders[0], ("no", "yes"), tensors, details, fitted))
    with visiting(store, models=[tmp_path / "probe", tmp_path / "mil"]) as client:
        assert [model["columns"] for model in client.api("store").json()["models"]] == [list("xyz"), ["no", "yes"]]
        expected = softmax(slide.features @ weights.numpy().T + np.arange(3), axis=1)
        assert np.allclose(numbers(client.api("model", "a", name="probe")), expected, atol=1e-4)
        assert (
            numbers(client.api("model", "b", name="mil")) == TileModel.load(tmp_path / "mil").score(store["b"])
        ).all()
        trained = ["trained on this" in client.api("model", name, name="mil").headers["x-about"] for name in "ab"]
        assert trained == [True, False]

    coarser = FittedOn(fitted.settings | {"mpp": 2.0})
    save_model(tmp_path / "coarse", SavedModel("mil", store.encoders[0], ("no", "yes"), tensors, details, coarser))
    for run, message in {"coarse": "mpp is 0.5", "nothing": "does not exist"}.items():
        with pytest.raises(SlidewiseError, match=message), visiting(store, models=[tmp_path / run]):
            pass


def test_patches_are_explained(tmp_path, embedder):
    (folder := tmp_path / "patches" / "tubule").mkdir(parents=True)
    for number in range(2):
        Image.fromarray(stores.pixels(number)[400:464, 400:464]).save(folder / f"{number}.png")
    store = embedder.embed(folder.parent, tmp_path / "store").store
    with pytest.raises(SlidewiseError, match="holds only patches"), visiting(store):
        pass
    embedder.embed(stores.slide(tmp_path / "a.svs"), store.root)
    with visiting(store) as client:
        assert "patch folder" in client.api("slide", "patches.part-00000").json()["problem"]
        x, y = store["a"].coords[0].tolist()
        hits = client.api("search", "a", x=x, y=y, exclude="slide").json()["tiles"]
        assert sorted(hit["path"] for hit in hits) == ["tubule/0.png", "tubule/1.png"]


def test_a_store_without_features_still_shows_why(tmp_path, embedder):
    with visiting(embedder.embed(stores.put(tmp_path / "a.svs", ""), tmp_path / "store").store) as client:
        assert client.api("status").json()[0][1] == "failed" and "empty" in client.api("slide", "a").json()["problem"]


def test_mistakes_are_named(store, client, monkeypatch):
    mistakes = {"already in use": {"port": client.base_url.port}, "port must be": {"port": 70_000}}
    for message, options in (mistakes | {"no encoder 'x'": {"encoder": "x"}}).items():
        with pytest.raises(SlidewiseError, match=message), visiting(store, **options):
            pass
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(SlidewiseError, match="`viewer` extra"), visiting(store):
        pass


def test_the_command_serves_without_torch_and_logs_no_token(store):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("view", store.root), **pipes) as process:
        try:
            address = process.stdout.readline().split()[-1]
            with Client(base_url=address, trust_env=False) as client:
                x, y = store["a"].coords[0].tolist()
                assert client.square("a").is_success and client.api("search", "a", x=x, y=y).json()["tiles"]
                assert client.get("nothing").status_code == 404
            assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()
        finally:
            process.send_signal(signal.SIGINT)
        logged = "".join(process.communicate(timeout=60))
    assert address.split("/")[-2] not in logged and "Traceback" not in logged


def test_the_slides_warnings_are_heard_without_a_visit(tmp_path):
    put_slide(tmp_path, "a", np.ones((2, 4), np.float32))
    with h5py.File(Store(tmp_path)["a"].path, "r+") as file:
        file.attrs["provenance"] = json.dumps(json.loads(file.attrs["provenance"]) | {"doubts": ["out of focus"]})
    heard = SimpleQueue()
    observer = Observer()
    observer.warn = heard.put
    with viewer.serve(tmp_path, observer=observer, slide_warnings=True):
        assert heard.get(timeout=60) == "a: out of focus."
