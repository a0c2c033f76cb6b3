"""A slide's warnings: how they are stored, and how those of many slides are summed up."""

import json

import numpy as np
from PIL import Image, ImageFilter
from stores import pixels, put, slide

from slidewise.engine.core.progress import NoteObserver, Notice, code_of
from slidewise.engine.slides.svs import write_svs
from slidewise.engine.store.notices import summarise
from slidewise.engine.store.records import Record, read_record


def test_a_blurred_slide_has_low_focus_scores_and_a_warning_that_outlives_its_record(tmp_path, embedder):
    slide(tmp_path / "in/sharp.svs")
    blurred = np.asarray(Image.fromarray(pixels(0)).filter(ImageFilter.GaussianBlur(4)))
    write_svs(tmp_path / "in/blurred.svs", blurred, 0.5, downsamples=(1, 4))
    report = embedder.embed(tmp_path / "in", tmp_path / "store")
    store = report.store
    sharp = store["sharp"]
    assert sharp.focus.shape == sharp.tissue_share.shape == (len(sharp),)
    assert store["blurred"].focus.max() < np.median(sharp.focus)
    darker = [(pixels(0)[y : y + 256, x : x + 256].min(2) < 225).mean() for x, y in sharp.coords]
    assert np.allclose(sharp.tissue_share, darker, atol=0.15)

    [warning] = [warning for warning in report.warnings if warning.code == "out-of-focus"]
    assert warning.startswith("blurred: out of focus") and warning in store.warnings()
    assert warning not in store.warnings(["sharp"])
    store.record_path("blurred").unlink()
    assert warning in store.warnings(["blurred"])


def test_a_record_without_codes_loads(tmp_path):
    record = read_record(put(tmp_path / "a.json", json.dumps({"id": "a", "source": "", "doubts": ["no glass seen"]})))
    assert (record.doubts, code_of(record.doubts[0])) == (["no glass seen"], "other")


def test_ten_thousand_slides_take_a_few_short_lines():
    def doubts(number):
        blur = Notice("out-of-focus", f"out of focus: {number % 70 + 30}% of its tiles are blurred")
        return [blur, Notice("no-glass", "no glass seen"), f"{number} of its tiles could not be read"][: number % 4]

    warnings = summarise(Record(f"s{number}", "", "done", doubts=doubts(number)) for number in range(10_000))
    assert [warning.code for warning in warnings] == ["out-of-focus", "no-glass", *["other"] * 6]
    assert "s2, s3, s5, s6 and 7,495 more" in warnings[0]
    assert warnings[1].startswith("5,000 slides (s2, s3, s6, s7, s10 and 4,995 more): no glass seen.")
    assert "and 2,490 more" in warnings[-1]
    assert max(map(len, warnings)) < 200


def test_listing_the_slides_says_which_inputs_are_left_out(tmp_path, embedder, caplog):
    for name, variant in (("good", 0), ("changed", 1), ("glass", "glass")):
        slide(tmp_path / f"in/{name}.svs", variant)
    store = embedder.embed(tmp_path / "in", tmp_path / "store").store
    slide(tmp_path / "in/changed.svs", 2)
    put(tmp_path / "in/torn.svs", "rubbish")
    embedder.embed(tmp_path / "in", store.root)
    heard = []
    assert [file.id for file in store.slides(observer=NoteObserver(heard.append))] == ["good"]
    [warning] = heard
    assert all(text in warning for text in ("3 inputs", "changed (its source has", "glass (no tissue", "torn ("))
    assert len(list(store)) == 1
    assert (caplog.records[-1].code, caplog.records[-1].message) == ("left-out", warning)
