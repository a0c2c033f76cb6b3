"""Weights from a hub that is served on loopback: its refusals, its commits, and working without it."""

import json
import re
import shutil
import socket
import time
from dataclasses import replace

import pytest
import timm
import torch
import torchvision
from huggingface_hub import constants, hf_hub_download
from local_hub import serving, use_hub
from safetensors.torch import save

from slidewise.engine import Embedder, Runtime, Settings
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.own_scale import preset_of
from slidewise.engine.encoders.presets import PRESETS
from slidewise.engine.encoders.spec import stored_spec, with_commits
from slidewise.engine.pipeline.specs import unread_configs
from slidewise.engine.slides.svs import write_svs

LUNIT_MEAN = (0.70322989, 0.53606487, 0.66096631)
EXTRA = torch.ones(2)
SMALL = "timm:test_resnet@hf:lab/net"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as server:
        yield server
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


@pytest.fixture(scope="module")
def resnet18():
    return torchvision.models.resnet18(num_classes=1).state_dict()


def small_files(**more):
    """A repository with new weights for timm's smallest ResNet."""
    config = timm_config("test_resnet", input_size=[3, 64, 64], mean=[0.1, 0.2, 0.3], std=[1, 1, 1])
    return {"model.safetensors": save(timm.create_model("test_resnet").state_dict()), "config.json": config, **more}


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def timm_config(architecture="resnet18", model_args=None, **preprocessing):
    return json.dumps(
        {"architecture": architecture, "model_args": model_args, "pretrained_cfg": preprocessing}
    ).encode()


@pytest.mark.parametrize(
    ("spec", "file"), [("lab/net", "model.safetensors"), ("lab/net", "pytorch_model.bin"), ("lab/net/a/b.pt", "a/b.pt")]
)
def test_hub_is_asked_once_and_told_nothing(spec, file, hub, resnet18, tmp_path):
    path = tmp_path / "weights"
    torch.save(resnet18, path)
    hub.commit("lab/net", {file: save(resnet18) if file == "model.safetensors" else path.read_bytes()})
    first = load_encoder(f"resnet18@hf:{spec}")
    assert torch.equal(first.module.conv1.weight, resnet18["conv1.weight"])
    assert all(url.startswith("/lab/net/resolve/") and "torch" not in agent for url, agent in hub.requests)
    hub.requests.clear()
    assert load_encoder(f"resnet18@hf:{spec}").name == first.name == f"resnet18-{first.weights_hash[:8]}"
    assert hub.requests == []


def test_hub_configuration_is_followed(hub, resnet18):
    pixels = {"input_size": [3, 128, 128], "interpolation": "bilinear", "mean": [0.1, 0.2, 0.3], "std": [1, 2, 3]}
    config = timm_config(model_args={"global_pool": "catavgmax", "num_classes": 9}, **pixels)
    hub.commit("lab/net", {"model.safetensors": save(resnet18), "config.json": config})
    encoder = load_encoder("resnet18@hf:lab/net")
    assert (encoder.size, encoder.interpolation) == (128, "bilinear")
    assert (encoder.mean, encoder.std) == ((0.1, 0.2, 0.3), (1, 2, 3))
    assert (encoder.architecture, encoder.width) == ("resnet18 global_pool=catavgmax", 1024)


def test_presets_repository_brings_its_normalisation(hub, tmp_path):
    weights = save(load_encoder("resnet50@random").module.state_dict())
    files = {"model.safetensors": weights, "config.json": timm_config("resnet50", mean=[0, 0, 0])}
    hub.commit("1aurent/resnet50.lunit_bt", files)
    assert load_encoder("resnet50@hf:1aurent/resnet50.lunit_bt").mean == LUNIT_MEAN
    assert preset_of("hf:1aurent/resnet50.lunit_bt").name == "lunit-bt"
    (copy,) = tmp_path.glob("cache/*lunit_bt/snapshots/*")
    (copy / "config.json").write_bytes(files["config.json"])
    with pytest.raises(SlidewiseError, match="another normalisation than lunit-bt's"):
        load_encoder(f"lunit-bt@{copy}")


@pytest.mark.parametrize(
    ("repo", "message"),
    [
        ((401, "GatedRepo"), "gated. Ask for access at https://huggingface.co/lab/net"),
        ((403, "GatedRepo"), "hf auth login"),
        ((401, "RepoNotFound"), "no repository lab/net"),
        ((503, ""), "the hub answered 503"),
        ({}, "has no model.safetensors or pytorch_model.bin"),
        ({"config.json": b"{"}, "not valid JSON"),
        ({"config.json": timm_config("resnet34")}, "Use hf:lab/net"),
        ({"config.json": timm_config(interpolation="lanczos")}, "want lanczos resizing"),
        ({"config.json": timm_config(input_size=[1, 224, 224])}, "tiles are square RGB"),
        ({"config.json": timm_config(mean=[0.5])}, "not a usable timm configuration"),
        (
            {"config.json": timm_config(model_args={"pretrained": True}), "model.safetensors": save({"bias": EXTRA})},
            "timm cannot build",
        ),
    ],
)
def test_hub_problem_is_explained(repo, message, hub):
    if isinstance(repo, dict):
        hub.commit("lab/net", repo)
    else:
        hub.repos["lab/net"] = repo
    with pytest.raises(SlidewiseError, match=re.escape(message)):
        load_encoder("resnet18@hf:lab/net")
    assert len(hub.requests) < 10


@pytest.mark.parametrize(("listening", "cause"), [(False, "refused"), (True, "timed out")])
def test_unreachable_hub_is_explained_at_once(listening, cause, monkeypatch, tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        use_hub(monkeypatch, silent.getsockname()[1], tmp_path)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        start = time.monotonic()
        with pytest.raises(SlidewiseError, match=f"Cannot download timm/resnet50.a1_in1k: .*{cause}.*NAME@FOLDER"):
            load_encoder("resnet50")
    assert time.monotonic() - start < 5


@pytest.mark.parametrize("statuses", [[429], [503], [429, 503, 502, 429]])
def test_a_busy_hub_is_asked_again(statuses, hub):
    commit = hub.commit("lab/net", small_files())
    hub.hiccups += statuses
    assert load_encoder(SMALL).commits == {"lab/net": commit}
    assert not hub.hiccups


@pytest.mark.parametrize("spec", [SMALL, "hf:lab/net"])
def test_a_new_commit_changes_nothing_until_its_weights_are_asked_for(spec, hub, monkeypatch):
    old = hub.commit("lab/net", small_files())
    first = load_encoder(spec)
    new = hub.commit("lab/net", small_files(**{"README.md": b"news"}))
    hf_hub_download("lab/net", "README.md")
    hub.requests.clear()
    assert load_encoder(spec).identity() == first.identity() and not hub.requests
    with monkeypatch.context() as offline:
        go_offline(offline)
        assert load_encoder(spec).commits == {"lab/net": old}

    hf_hub_download("lab/net", "model.safetensors")
    assert load_encoder(spec).commits == {"lab/net": new}
    assert load_encoder(f"{spec}:{old}").identity() == first.identity()
    hub.commit("lab/net", small_files(**{"README.md": b"more news"}))
    hf_hub_download("lab/net", "README.md")
    with pytest.raises(SlidewiseError, match="holds different weights"):
        load_encoder(spec)


def test_a_revision_is_taken_only_when_it_is_named(hub):
    main = hub.commit("lab/net", small_files())
    tag = hub.commit("lab/net", small_files(), "v1.0")
    hf_hub_download("lab/net", "config.json")
    assert load_encoder("hf:lab/net:v1.0").commits == {"lab/net": tag}
    assert load_encoder(f"{SMALL}:v1.0/model.safetensors").commits == {"lab/net": tag}
    assert load_encoder("hf:lab/net").commits == {"lab/net": main}
    with pytest.raises(SlidewiseError, match="has no revision v2"):
        load_encoder("hf:lab/net:v2")
    with pytest.raises(SlidewiseError, match="A revision is written"):
        load_encoder("hf:lab/net@v1.0")


def test_a_preset_downloads_its_pinned_commit(hub, monkeypatch):
    pinned = hub.commit("lab/net", small_files())
    hub.commit("lab/net", small_files())
    row = replace(PRESETS["resnet18"], architecture="test_resnet", repo="lab/net", revision=pinned, width=0)
    monkeypatch.setitem(PRESETS, "resnet18", row)
    encoder = load_encoder("resnet18")
    recorded = with_commits(encoder.spec, encoder.commits)
    assert recorded == f"resnet18@hf:lab/net:{pinned}" == stored_spec("resnet18", "0" * 64, [recorded], None)
    assert load_encoder(recorded).name == "resnet18"


@pytest.mark.slow
def test_a_store_keeps_its_own_commit(hub, tmp_path, kidney):
    old = hub.commit("lab/net", small_files())
    slides = [write_svs(tmp_path / f"{n}.svs", kidney[500 + n :][:512, 500:1012], 0.5) for n in range(3)]
    with Embedder("hf:lab/net", Runtime(device="cpu")) as embedder:
        embedder.embed(slides[0], tmp_path / "store", Settings(tile=128))
        worker = embedder._pool.workers[0]
        embedder.embed(slides[1], tmp_path / "store")
        assert embedder._pool.workers == [worker]

    hub.commit("lab/net", small_files())
    shutil.rmtree(tmp_path / "cache")  # as on another machine
    with Embedder("hf:lab/net", Runtime(device="cpu")) as embedder:
        store = embedder.embed(slides, tmp_path / "store").store
    assert [slide.provenance["spec"] for slide in store.slides()] == [f"hf:lab/net:{old}"] * 3
    assert store.encoders == ["hf-lab-net"]


def test_offline_without_the_configuration_the_advice_keeps_the_normalisation(hub, monkeypatch, tmp_path):
    files = small_files()
    commit = hub.commit("lab/net", files)
    hf_hub_download("lab/net", "model.safetensors")
    go_offline(monkeypatch)
    with pytest.raises(SlidewiseError, match=f"hf download lab/net config.json --revision {commit}") as caught:
        load_encoder(SMALL)
    assert "@FILE" not in str(caught.value)

    copy = tmp_path / "me@lab"
    copy.mkdir()
    for name, content in files.items():
        (copy / name).write_bytes(content)
    for spec in (f"timm:test_resnet@{copy}", f"hf:{copy}", f"hf:{copy}@random"):
        assert load_encoder(spec).mean == (0.1, 0.2, 0.3)
    bare = load_encoder(f"timm:test_resnet@{copy}/model.safetensors")
    (warning,) = unread_configs([bare.spec], {bare.name: bare.identity()}, has_own_scale=False)
    assert "states mean [0.1, 0.2, 0.3]" in warning


def test_a_repository_that_a_preset_uses_a_part_of_still_serves_whole(hub):
    hub.commit("timm/resnet50.tv_in1k", {"config.json": timm_config("resnet50")})
    assert preset_of("resnet50@hf:timm/resnet50.tv_in1k").network == "resnet50"
