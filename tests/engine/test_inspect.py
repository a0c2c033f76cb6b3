"""`inspect` foretells what `embed` does."""

import json

import pytest
from conftest import run_command
from PIL import Image
from stores import SIDE, put, slide, slide_bytes, snapshot

from slidewise.engine import Settings, inspect, inspection


@pytest.mark.parametrize("masks", [None, "masks"])
def test_inspect_agrees_with_embed(tmp_path, embedder, masks):
    folder, masks = tmp_path / "in", masks and tmp_path / masks
    good = [("a", 0, 0.5), ("copy", 0, 0.5), ("fine", 1, 0.25), ("glass", "glass", 0.5), ("glass2", "glass", 0.5)]
    for name, variant, mpp in [*good, ("coarse", 2, 4.0), ("unscaled", 3, "?"), ("unscaled2", 3, "?"), ("two", 4, 0.5)]:
        slide(folder / f"{name}.svs", variant, mpp)
        put(tmp_path / f"masks/{name}.geojson", '{"type": "Polygon", "coordinates": [[[0,0], [900,0], [0,900]]]}')
    slide(folder / "two.tif", 5)
    put(folder / "cut.svs", slide_bytes(6, 0.5)[:50_000])
    (folder / "gone.svs").symlink_to("nowhere")
    Image.new("RGB", (32, 32), "red").save(folder / "patch.png")

    before, settings = snapshot(tmp_path, "*"), Settings(tile=200, overlap=20)
    surveys = inspect(folder, settings=settings, masks=masks)
    assert snapshot(tmp_path, "*") == before
    records = embedder.embed(folder, tmp_path / "store", settings, masks=masks).records
    assert {survey.id: (survey.tiles, survey.problem) for survey in surveys} == {
        record.id: (record.tiles, record.reason if record.status == "failed" else None) for record in records
    }
    assert sum(survey.tiles > 0 for survey in surveys) == (4 if masks else 3)


def test_inspect_shows_the_scale_its_origin_and_the_disk(tmp_path):
    for name, variant, mpp in [("a", 0, 0.25), ("b", 1, 0.25), ("c", 2, "?")]:
        slide(tmp_path / f"{name}.svs", variant, mpp)
    manifest = put(tmp_path / "m.csv", "path,mpp,patient_id\na.svs,,P1\nb.svs,0.5,P1\nc.svs,,P2\ngone.svs,,P3")
    shown = run_command("inspect", manifest, "--slide-mpp", "0.4", "--dtype", "float16", "--json")
    *rows, gone = json.loads(shown.stdout)
    assert (shown.returncode, gone["patient"], "No such file" in gone["problem"]) == (1, "P3", True)
    assert [(row["mpp"][0], row["mpp_source"]) for row in rows] == [
        (0.25, "file"),
        (0.5, "manifest"),
        (0.4, "--slide-mpp"),
    ]
    for row in rows:
        assert (row["width"], row["levels"], row["problem"]) == (SIDE, 2, None)
        assert row["bytes"] == row["tiles"] * (2048 * 2 + 24) > 0


def test_several_processes_find_what_one_does(tmp_path, monkeypatch):
    for number in range(3):
        slide(tmp_path / f"{number}.svs", number, 0.5)
    put(tmp_path / "cut.svs", slide_bytes(6, 0.5)[:50_000])
    monkeypatch.setattr(inspection, "reading_threads", lambda: 2)
    by_one = inspect(tmp_path)
    monkeypatch.setattr(inspection, "SLIDES_A_PROCESS", 1)
    assert inspect(tmp_path) == by_one
    assert [bool(survey.tiles) for survey in by_one] == [True, True, True, False]
