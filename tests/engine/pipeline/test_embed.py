"""The main job, through the command line and from Python."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
import timm
import torch
from conftest import QUICK_ENCODER, needs, run_command
from openslide import OpenSlide
from PIL import Image
from safetensors.torch import save_file

from slidewise.engine import Embedder, Runtime, Settings, SlidewiseError, Store, embed
from slidewise.engine.slides.svs import CODECS, write_svs

MODELS = {"resnet50": "resnet50.a1_in1k", "swin-t": "swin_tiny_patch4_window7_224.ms_in1k"}


@pytest.fixture(scope="module")
def published():
    with Embedder(list(MODELS), Runtime(device="cpu")) as embedder:
        yield (
            embedder,
            {name: timm.create_model(tag, pretrained=True, num_classes=0).eval() for name, tag in MODELS.items()},
        )


@pytest.fixture
def slide(kidney, tmp_path):
    return write_svs(tmp_path / "core.svs", kidney, 0.5)


@torch.no_grad()
def worst_cosine(slide, features_file, model, rows):
    """With nothing of Slidewise: h5py, OpenSlide, Pillow and timm."""
    with h5py.File(features_file) as file:
        features, coords, side = (
            file["features"][rows],
            file["coords"][rows],
            int(file["coords"].attrs["patch_size_level0"]),
        )
    regions = [OpenSlide(slide).read_region(xy, 0, (side, side)).convert("RGB") for xy in coords.tolist()]
    pixels = torch.from_numpy(np.array([region.resize((224, 224), Image.Resampling.BICUBIC) for region in regions]))
    normalised = (pixels / 255 - torch.tensor(model.pretrained_cfg["mean"])) / torch.tensor(model.pretrained_cfg["std"])
    return torch.cosine_similarity(model(normalised.permute(0, 3, 1, 2)), torch.from_numpy(features)).min()


@pytest.mark.slow
def test_each_codec_at_20x_and_40x_keeps_the_bound_with_published_weights(published, kidney, tmp_path):
    embedder, models = published
    slides = [
        write_svs(tmp_path / f"{codec}-{side}.svs", kidney[500:, 500:][: side + 8, : 2 * side + 8].copy(), mpp, codec)
        for codec in CODECS
        for mpp, side in ((0.499, 257), (0.25, 512))
    ]
    report = embedder.embed(slides, tmp_path / "store", Settings(min_tissue=0))
    assert [record.tiles for record in report.records] == [2] * len(slides)
    for name, model in models.items():
        for slide in slides:
            assert worst_cosine(slide, tmp_path / f"store/{name}/{slide.stem}.h5", model, [1]) >= 0.9999


@pytest.mark.slow
def test_a_real_slide_keeps_the_bound_with_published_weights(published, real_data, tmp_path):
    embedder, models = published
    slide = real_data / "slides/CMU-1-Small-Region.svs"
    embedder.embed(slide, tmp_path)
    for name, model in models.items():
        assert worst_cosine(slide, tmp_path / name / f"{slide.stem}.h5", model, slice(None, None, 4)) >= 0.9999


def test_another_batch_size_thread_count_or_decoder_gives_the_same_rows(embedder, slide, tmp_path):
    needs("nvidia.nvimgcodec")
    settings = Settings(overlap=64)
    usual = embedder.embed(slide, tmp_path / "usual", settings).store["core"]
    runtime = Runtime(device="cpu", decoder="nvimgcodec", batch=3, threads=5)
    other = embed(slide, tmp_path / "other", QUICK_ENCODER, settings, runtime).store["core"]
    assert (other.provenance["decoder"], other.provenance["batch"]) == ("nvimgcodec", 3)
    assert np.array_equal(usual.coords, other.coords)
    assert np.allclose(usual.features, other.features, rtol=1e-4, atol=1e-5)
    assert len(np.unique(usual.features, axis=0)) == len(usual) > 8


@pytest.mark.slow
def test_the_command_says_what_it_did_and_one_bad_file_fails_alone(slide, tmp_path):
    (tmp_path / "notes.svs").write_text("not a slide")
    done = run_command("embed", slide, tmp_path / "notes.svs", "--out", tmp_path / "store", "--encoder", QUICK_ENCODER)
    assert done.returncode == 1
    assert "notes: failed: its format is not supported" in done.stderr
    for expected in ("1 done, 1 failed", "tiles/s", "decode", "The limit was"):
        assert expected in done.stdout
    assert [stored.id for stored in Store(tmp_path / "store")] == ["core"]
    assert not list(tmp_path.rglob("*.tmp"))
    status = json.loads(run_command("status", tmp_path / "store", "--json").stdout)
    assert [(row["id"], row["status"]) for row in status] == [("core", "done"), ("notes", "failed")]


def assert_refused(done, cause, store):
    assert done.returncode == 2
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert len(done.stderr) < 1000
    assert not store.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere.svs"], "'nowhere.svs' does not exist"),
        (["core.svs", "--encoder", "resnet5O"], "Did you mean resnet50"),
        (["core.svs", "--overlap", "256"], "overlap must be between 0 and 255"),
        (["core.svs", "--mpp", "nan"], "mpp must be between"),
        (["core.svs", "--encoder", "resnet18@absent.pt"], "absent.pt"),
        (["core.svs", "--encoder", "resnet18@other.safetensors"], "conv1.weight"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(slide, tmp_path, arguments, cause):
    save_file({"conv1.weight": torch.zeros(3)}, tmp_path / "other.safetensors")
    assert_refused(run_command("embed", *arguments, "--out", "store", cwd=tmp_path), cause, tmp_path / "store")


@pytest.mark.slow
def test_unreachable_weights_get_a_short_message_and_leave_nothing(slide, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_refused(
        run_command("embed", slide, "--out", tmp_path / "store"), "timm/resnet50.a1_in1k", tmp_path / "store"
    )


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_is_asked_for_is_never_replaced_by_the_cpu(slide, tmp_path):
    with pytest.raises(SlidewiseError, match="no usable GPU"):
        embed(slide, tmp_path / "store", QUICK_ENCODER, runtime=Runtime(device="cuda"))


def test_features_that_are_not_finite_are_never_stored(slide, tmp_path):
    weights = timm.create_model("test_resnet", num_classes=0).state_dict()
    weights["bn1.running_var"] -= 2
    save_file(weights, tmp_path / "broken.safetensors")
    report = embed(slide, tmp_path / "store", f"timm:test_resnet@{tmp_path}/broken.safetensors")
    assert "NaN or infinite" in report.failed[0].reason
    assert not list(tmp_path.rglob("*.h5"))


@pytest.mark.slow
def test_doctor_finds_nothing_wrong():
    done = run_command("doctor")
    assert done.returncode == 0, done.stdout
    assert "ok       embedding on the CPU, ctranspath@random" in done.stdout


def test_the_command_line_starts_without_the_heavy_libraries():
    script = "import sys, slidewise.cli.main; print({'torch', 'numpy', 'h5py', 'PIL'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
