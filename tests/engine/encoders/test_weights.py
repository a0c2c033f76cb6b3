"""Checkpoints in their publishers' layouts, broken checkpoints, and the hub."""

import hashlib
import json
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
import torchvision
from huggingface_hub import constants
from safetensors.torch import save, save_file
from torch import nn

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.load import load_encoder

IMAGENET_MEAN = (0.485, 0.456, 0.406)
LUNIT_MEAN = (0.70322989, 0.53606487, 0.66096631)
EXTRA = torch.ones(2)


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def headless(model):
    model.fc = nn.Identity()
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def tile():
    return torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def resnet18():
    return headless(torchvision.models.resnet18()).state_dict()


@pytest.fixture(scope="module")
def resnet50(tile, tmp_path_factory):
    model = headless(torchvision.models.resnet50())
    path = tmp_path_factory.mktemp("resnet50") / "model.safetensors"
    save_file(model.state_dict(), path)
    name = load_encoder(f"resnet50@{path}").name
    return SimpleNamespace(tensors=model.state_dict(), features=model(tile), path=path, name=name)


@pytest.fixture
def path(tmp_path):
    """Removed afterwards: pytest would keep gigabytes of these."""
    path = tmp_path / "me@lab.pth"
    yield path
    path.unlink(missing_ok=True)


LAYOUTS = {
    "vissl": lambda tensors: {
        "phase_idx": 7,
        "classy_state_dict": {
            "base_model": {"model": {"trunk": prefixed("_feature_blocks.", tensors), "heads": {"0.weight": EXTRA}}}
        },
    },
    "vissl-converted": lambda tensors: {"model_state_dict": prefixed("_feature_blocks.", tensors)},
    "vissl-flat": lambda tensors: prefixed("_feature_blocks.", tensors),
    "moco": lambda tensors: {
        "arch": "resnet50",
        "state_dict": prefixed("module.encoder_q.", {**tensors, "fc.0.weight": EXTRA, "fc.2.bias": EXTRA})
        | prefixed("module.", {"encoder_k.conv1.weight": EXTRA, "queue": EXTRA, "queue_ptr": EXTRA}),
    },
    "swav": lambda tensors: prefixed(
        "module.", {**tensors, "projection_head.0.weight": EXTRA, "prototypes.weight": EXTRA}
    ),
    "barlow-twins": lambda tensors: {
        "optimizer": {"state": {}},
        "model": prefixed("module.backbone.", tensors)
        | prefixed("module.", {"projector.0.weight": EXTRA, "bn.running_mean": EXTRA}),
    },
    "flat-without-counters": lambda tensors: {key: value for key, value in tensors.items() if "tracked" not in key},
    "classifier": lambda tensors: {"state_dict": {**tensors, "fc.weight": torch.ones(9, 2048), "fc.bias": EXTRA}},
    "data-parallel": lambda tensors: {"state_dict": prefixed("module.", tensors)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_layout_matches_torchvision(layout, resnet50, tile, path):
    torch.save(LAYOUTS[layout](resnet50.tensors), path, _use_new_zipfile_serialization=layout != "moco")
    encoder = load_encoder(f"resnet50@{path}")
    torch.testing.assert_close(encoder.module(tile), resnet50.features)
    assert encoder.name == resnet50.name == f"resnet50-{encoder.weights_hash[:8]}"


def test_hash_follows_the_values_alone(resnet18, path):
    def hash_of(tensors):
        torch.save(tensors, path)
        return load_encoder(f"resnet18@{path}").weights_hash

    original = hash_of(resnet18)
    channels_last = resnet18["conv1.weight"].double().contiguous(memory_format=torch.channels_last)
    assert hash_of({**resnet18, "conv1.weight": channels_last, "bn1.num_batches_tracked": torch.tensor(9)}) == original
    assert hash_of({**resnet18, "bn1.running_mean": resnet18["bn1.running_mean"] + 1e-6}) != original


def test_encoder_outlives_its_file(resnet18, path):
    save_file(resnet18, path)
    encoder = load_encoder(f"resnet18@{path}")
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(encoder.module.conv1.weight, resnet18["conv1.weight"])


def test_ctranspath_in_both_layouts(tile, path):
    model = timm.create_model("swin_tiny_patch4_window7_224", num_classes=0)
    model.patch_embed.proj = nn.Sequential(
        *(nn.Conv2d(3, 12, 3, 2, 1, bias=False), nn.BatchNorm2d(12), nn.ReLU()),
        *(nn.Conv2d(12, 24, 3, 2, 1, bias=False), nn.BatchNorm2d(24), nn.ReLU()),
        nn.Conv2d(24, 96, 1),
    )
    current = model.eval().requires_grad_(False).state_dict()
    official = dict(current)
    for stage, depth in enumerate((2, 2, 6, 2)):
        for block in range(depth):
            official[f"layers.{stage}.blocks.{block}.attn.relative_position_index"] = torch.zeros(49, 49).long()
            if block % 2 and stage < 3:
                official[f"layers.{stage}.blocks.{block}.attn_mask"] = torch.zeros(4 ** (3 - stage), 49, 49)
        for part in ("reduction.weight", "norm.weight", "norm.bias") if stage < 3 else ():
            official[f"layers.{stage}.downsample.{part}"] = official.pop(f"layers.{stage + 1}.downsample.{part}")
    assert (len(official), len(current)) == (200, 183)

    hashes = set()
    for checkpoint in ({"model": official}, {"model": {**official, "head.weight": EXTRA}}, current):
        torch.save(checkpoint, path)
        encoder = load_encoder(f"ctranspath@{path}")
        assert torch.equal(encoder.module(tile), model(tile))
        hashes.add(encoder.weights_hash)
    assert len(hashes) == 1
    assert encoder.interpolation == "bilinear"


@pytest.mark.parametrize("architecture", ["levit_128s", "deit_tiny_distilled_patch16_224", "resnetblur18"])
def test_other_timm_models_keep_their_computed_buffers_and_lose_their_heads(architecture, tile, path):
    model = timm.create_model(architecture).eval().requires_grad_(False)
    torch.save(model.state_dict(), path)
    expected = model.forward_head(model.forward_features(tile), pre_logits=True)
    torch.testing.assert_close(load_encoder(f"timm:{architecture}@{path}").module(tile), expected)


def test_ctranspath_refuses_swin_weights(path):
    torch.save(load_encoder("swin-t@random").module.state_dict(), path)
    with pytest.raises(SlidewiseError, match=r"missing: patch_embed\.proj\.0\.weight.*\n  2 unexpected"):
        load_encoder(f"ctranspath@{path}")


def test_lunit_file_brings_its_normalisation(resnet50, tmp_path):
    (tmp_path / "bt_rn50_ep200.torch").symlink_to(resnet50.path)
    encoder = load_encoder(f"resnet50@{tmp_path}/bt_rn50_ep200.torch")
    assert (encoder.mean, encoder.name) == (LUNIT_MEAN, f"lunit-bt-{encoder.weights_hash[:8]}")
    assert load_encoder(f"resnet50@{resnet50.path}").mean == IMAGENET_MEAN


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bn1.running_var": None}, "1 missing: bn1.running_var"),
        ({"bn1.bias": None, "bn1.beta": torch.ones(64)}, "1 missing: bn1.bias\n  1 unexpected: bn1.beta"),
        ({"bn1.bias": EXTRA}, "1 misshapen: bn1.bias is float[2], not float[64]"),
        ({"bn1.bias": torch.ones(64, dtype=torch.int8)}, "bn1.bias is int8[64]"),
        ({"bn1.bias": torch.ones(64, device="meta")}, "bn1.bias is not a dense tensor"),
        ({"bn1.bias": [0.0] * 64}, "bn1.bias is list"),
        ({"bn1.bias": torch.arange(-1.0, 63).sqrt()}, "1 with NaN or infinity: bn1.bias"),
        ({"bn1.bias": torch.full((64,), -1e300, dtype=torch.float64)}, "1 with NaN or infinity: bn1.bias"),
        ({"module.bn1.bias": torch.ones(64)}, "some tensors twice"),
    ],
)
def test_wrong_tensors_are_listed(change, message, resnet18, path):
    torch.save({name: value for name, value in (resnet18 | change).items() if value is not None}, path)
    with pytest.raises(SlidewiseError, match=re.escape(message)):
        load_encoder(f"resnet18@{path}")


def test_another_architecture_gives_a_short_list(resnet50):
    with pytest.raises(SlidewiseError, match="198 unexpected") as caught:
        load_encoder(f"resnet18@{resnet50.path}")
    assert len(str(caught.value).replace(str(resnet50.path), "")) < 500


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_refused_and_never_runs(zipped, path):
    marker = path.with_name("ran")

    class Payload:
        def __reduce__(self):
            return Path.touch, (marker,)

    torch.save({"conv1.weight": EXTRA, "extra": Payload()}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(SlidewiseError, match="more than tensors and plain values"):
        load_encoder(f"resnet18@{path}")
    assert not marker.exists()


@pytest.mark.parametrize("kept", [0.001, 0.5, 0.999])
@pytest.mark.parametrize("container", ["safetensors", "zip", "legacy"])
def test_truncated_file(container, kept, path):
    tensors = {"conv1.weight": torch.ones(64, 3, 7, 7)}
    torch.save(tensors, path, _use_new_zipfile_serialization=container == "zip")
    content = save(tensors) if container == "safetensors" else path.read_bytes()
    path.write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(SlidewiseError, match="truncated"):
        load_encoder(f"resnet18@{path}")


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "Is a directory"),
        (Path.touch, "is empty"),
        (lambda path: path.write_text("<html>Sign in</html>"), "not a safetensors or torch.save file"),
        (lambda path: torch.save(EXTRA, path), "no named tensors"),
    ],
)
def test_file_that_holds_no_weights(prepare, message, tmp_path):
    prepare(tmp_path / "weights")
    with pytest.raises(SlidewiseError, match=message):
        load_encoder(f"resnet18@{tmp_path}/weights")


class HubHandler(BaseHTTPRequestHandler):
    """The hub's file protocol, over the server's `repos`: each a dict of files, or a refusal."""

    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        repo, _, name = self.path[1:].partition("/resolve/main/")
        files = self.server.repos.get(repo, (401, "RepoNotFound"))
        status, code = files if isinstance(files, tuple) else (200, "") if name in files else (404, "EntryNotFound")
        content = files[name] if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def use_hub(monkeypatch, port, cache):
    """What HF_ENDPOINT and HF_HUB_CACHE would have set, had they been there at import."""
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repos, server.requests = {}, []
        use_hub(monkeypatch, server.server_port, tmp_path / "cache")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def timm_config(architecture="resnet18", model_args=None, **preprocessing):
    return json.dumps(
        {"architecture": architecture, "model_args": model_args, "pretrained_cfg": preprocessing}
    ).encode()


@pytest.mark.parametrize(
    ("spec", "file"), [("lab/net", "model.safetensors"), ("lab/net", "pytorch_model.bin"), ("lab/net/a/b.pt", "a/b.pt")]
)
def test_hub_is_asked_once_and_told_nothing(spec, file, hub, resnet18, path):
    torch.save(resnet18, path)
    hub.repos["lab/net"] = {file: save(resnet18) if file == "model.safetensors" else path.read_bytes()}
    first = load_encoder(f"resnet18@hf:{spec}")
    assert torch.equal(first.module.conv1.weight, resnet18["conv1.weight"])
    assert all(url.startswith("/lab/net/resolve/") and "torch" not in agent for url, agent in hub.requests)
    hub.requests.clear()
    assert load_encoder(f"resnet18@hf:{spec}").name == first.name == f"resnet18-{first.weights_hash[:8]}"
    assert hub.requests == []


def test_hub_configuration_is_followed(hub, resnet18):
    pixels = {"input_size": [3, 128, 128], "interpolation": "bilinear", "mean": [0.1, 0.2, 0.3], "std": [1, 2, 3]}
    config = timm_config(model_args={"global_pool": "catavgmax", "num_classes": 9}, **pixels)
    hub.repos["lab/net"] = {"model.safetensors": save(resnet18), "config.json": config}
    encoder = load_encoder("resnet18@hf:lab/net")
    assert (encoder.size, encoder.interpolation) == (128, "bilinear")
    assert (encoder.mean, encoder.std) == ((0.1, 0.2, 0.3), (1, 2, 3))
    assert (encoder.architecture, encoder.width) == ("resnet18 global_pool=catavgmax", 1024)


def test_presets_repository_brings_its_normalisation(hub, resnet50):
    files = {"model.safetensors": resnet50.path.read_bytes(), "config.json": timm_config("resnet50", mean=[0, 0, 0])}
    hub.repos["1aurent/resnet50.lunit_bt"] = files
    assert load_encoder("resnet50@hf:1aurent/resnet50.lunit_bt").mean == LUNIT_MEAN


@pytest.mark.parametrize(
    ("repo", "message"),
    [
        ((401, "GatedRepo"), "gated. Ask for access at https://huggingface.co/lab/net"),
        ((403, "GatedRepo"), "hf auth login"),
        ((401, "RepoNotFound"), "no repository lab/net"),
        ((503, ""), "the hub answered 503"),
        ({}, "has no model.safetensors or pytorch_model.bin"),
        ({"config.json": b"{"}, "not valid JSON"),
        ({"config.json": timm_config("resnet34")}, "Use timm:resnet34@hf:lab/net"),
        ({"config.json": timm_config(interpolation="lanczos")}, "want lanczos resizing"),
        ({"config.json": timm_config(input_size=[1, 224, 224])}, "tiles are square RGB"),
        ({"config.json": timm_config(mean=[0.5])}, "not a usable timm configuration"),
        (
            {"config.json": timm_config(model_args={"pretrained": True}), "model.safetensors": save({"bias": EXTRA})},
            "timm cannot build",
        ),
    ],
)
def test_hub_problem_is_explained_at_once(repo, message, hub):
    hub.repos["lab/net"] = repo
    start = time.monotonic()
    with pytest.raises(SlidewiseError, match=re.escape(message)):
        load_encoder("resnet18@hf:lab/net")
    assert time.monotonic() - start < 5


@pytest.mark.parametrize(("listening", "cause"), [(False, "refused"), (True, "timed out")])
def test_unreachable_hub_is_explained_at_once(listening, cause, monkeypatch, tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        use_hub(monkeypatch, silent.getsockname()[1], tmp_path)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        start = time.monotonic()
        with pytest.raises(SlidewiseError, match=f"Cannot download timm/resnet50.a1_in1k: .*{cause}.*NAME@FILE"):
            load_encoder("resnet50")
    assert time.monotonic() - start < 5
