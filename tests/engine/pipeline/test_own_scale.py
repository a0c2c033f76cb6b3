"""The scale and the encoder that a run takes when the user names none."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import QUICK_ENCODER
from stores import put, slide

from slidewise.engine import Embedder, Runtime, Settings, SlidewiseError, Store, embed, inspect
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.own_scale import choose_scale, off_scale, preset_of
from slidewise.engine.encoders.snapshots import Seen, write_snapshot

NETWORK = QUICK_ENCODER.partition("@")[0]


def snapshot_of(path, **facts):
    """The quick encoder, with a weight of its own so that it gets a folder of its own."""
    encoder = load_encoder(QUICK_ENCODER)
    next(encoder.module.parameters()).mul_(1.01)
    write_snapshot(path, encoder.module, replace(encoder.preset, mpp=0.5), Seen(), **facts)
    return f"{NETWORK}@{path}"


@pytest.fixture(scope="module")
def coarse(tmp_path_factory):
    """A snapshot that was trained on tiles of 64 px at 1 µm/px."""
    spec = snapshot_of(tmp_path_factory.mktemp("run") / "a.safetensors", trained_at={"mpp": 1.0, "tile": 64})
    with Embedder(spec, Runtime(device="cpu")) as warm:
        yield warm


def scale(report):
    [stored] = {(file.attrs["mpp"], file.attrs["patch_size"]) for file in files(report)}
    assert stored == (report.settings.mpp, report.settings.tile)
    return stored


def files(report):
    [record, *_] = report.records
    return [report.store.slide(record.id, name) for name in record.encoders]


@pytest.mark.parametrize(
    ("specs", "given", "expected", "off"),
    [
        (["ctranspath"], {}, (1.0, 256), []),
        (["ctranspath"], {"precision": "int8"}, (1.0, 256), []),
        (["ctranspath"], {"mpp": 0.5}, (0.5, 256), ["ctranspath"]),
        (["ctranspath"], {"tile": 224}, (1.0, 224), []),
        (["resnet50"], {}, (0.5, 256), []),
        (["resnet50", "ctranspath"], {}, (1.0, 256), []),
        (["lunit-s16", "ctranspath"], {}, (0.5, 256), ["ctranspath"]),
        (["ctranspath", "lunit-s16"], {}, (1.0, 256), ["lunit-s16"]),
    ],
)
def test_the_first_encoder_with_a_scale_decides(specs, given, expected, off):
    presets = {spec: preset_of(spec) for spec in specs}
    settings = choose_scale(Settings(**given), presets)
    assert (settings.mpp, settings.tile) == expected
    assert [warning.split()[0] for warning in off_scale(settings, presets)] == off


@pytest.mark.slow
def test_a_new_folder_takes_its_encoders_scale_and_inspect_agrees(tmp_path, coarse):
    report = coarse.embed(path := slide(tmp_path / "a.svs"), tmp_path / "store")
    assert (scale(report), report.run_warnings) == ((1.0, 64), [])
    assert inspect(path, coarse.specs)[0].tiles == report.tiles


def test_an_existing_folder_keeps_its_scale_and_is_told_that_it_is_off(tmp_path, coarse):
    coarse.embed(slide(tmp_path / "a.svs"), tmp_path / "store", Settings(mpp=0.5, tile=256))
    report = coarse.embed(slide(tmp_path / "b.svs", 1), tmp_path / "store")
    assert (scale(report), [warning.code for warning in report.run_warnings]) == ((0.5, 256), ["off-scale"])
    with pytest.raises(SlidewiseError, match=r"mpp is 0\.5, not 1\.0"):
        coarse.embed(tmp_path / "b.svs", tmp_path / "store", Settings(mpp=1.0))


def test_a_new_encoder_joins_the_stores_scale_unless_it_has_its_own(tmp_path, coarse, embedder):
    path = slide(tmp_path / "a.svs")
    coarse.embed(path, tmp_path / "one")
    assert scale(embedder.embed(path, tmp_path / "one")) == (1.0, 64)
    embedder.embed(path, tmp_path / "two")
    assert scale(coarse.embed(path, tmp_path / "two")) == (1.0, 64)


def test_an_early_snapshot_takes_its_runs_scale_and_never_its_starts(tmp_path):
    spec = snapshot_of(tmp_path / "run/snapshots/epoch-0001.safetensors")
    assert preset_of(spec).mpp is None
    put(tmp_path / "run/run.json", json.dumps({"settings": {"mpp": 2.0, "tile": 128}}))
    preset = load_encoder(spec).preset
    assert (preset.mpp, preset.tile) == (2.0, 128)


def test_a_store_with_one_encoder_needs_no_encoder_named(tmp_path, embedder):
    embedder.embed(slide(tmp_path / "a.svs"), tmp_path / "store")
    [name] = Store(tmp_path / "store").encoders
    report = embed(slide(tmp_path / "b.svs", 1), tmp_path / "store", runtime=Runtime(device="cpu"))
    assert (report.store.encoders, [file.id for file in report.store]) == ([name], ["a", "b"])


def test_a_store_whose_weights_have_gone_asks_for_them(tmp_path, coarse):
    coarse.embed(path := slide(tmp_path / "a.svs"), tmp_path / "store")
    weights = Path(coarse.specs[0].partition("@")[2])
    away = weights.rename(tmp_path / "away")
    try:
        with pytest.raises(SlidewiseError, match=r"cannot be found\. Name them with --encoder"):
            embed(path, tmp_path / "store")
    finally:
        away.rename(weights)
