"""Ids and output folders that the file system cannot take as they are."""

from pathlib import Path

import pytest

from slidewise.engine import SlidewiseError, Store, export
from slidewise.engine.core.paths import user_path
from slidewise.engine.slides.svs import write_svs


def slide(folder, name, kidney):
    (path := folder / f"{name}.svs").parent.mkdir(parents=True, exist_ok=True)
    write_svs(path, kidney[500:1012, 500:1012].copy(), 0.5, note=name)


@pytest.mark.parametrize("nested", ["x.json/y", "x.h5/y", "x.jpg/deep/y"])
@pytest.mark.parametrize("first", ["plain", "nested", "both"])
def test_an_id_whose_folder_is_anothers_file_fails_alone(embedder, kidney, tmp_path, nested, first):
    slides, store, winner = tmp_path / "slides", tmp_path / "store", nested if first == "nested" else "x"
    if first != "both":
        slide(slides, winner, kidney)
        embedder.embed(slides, store)
    for name in ("x", nested):
        slide(slides, name, kidney)
    for _ in range(2):
        (failed,) = embedder.embed(slides, store).failed
        assert "would have the name of" in failed.reason
        assert [stored.id for stored in Store(store)] == [winner]
        assert sorted(record.status for record in Store(store).status()) == ["done", "failed"]
    Path(failed.source).rename(slides / "renamed.svs")
    embedder.embed(slides, store)
    assert [record.status for record in Store(store).status()] == ["done", "done"]


@pytest.mark.parametrize(("out", "cause"), [("loop", "loop of"), ("loop/a", "loop of"), ("~nosuchuser/a", "neither")])
def test_an_out_that_leads_nowhere_is_a_clear_error(embedder, kidney, tmp_path, monkeypatch, out, cause):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    slide(tmp_path / "slides", "a", kidney)
    store = embedder.embed("slides", "store").store
    for attempt in (lambda: embedder.embed("slides", out), lambda: export(store, "clam", out), lambda: Store(out)):
        with pytest.raises(SlidewiseError, match=cause):
            attempt()


def test_a_folder_whose_name_starts_with_a_tilde_is_taken_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("~nosuchuser").mkdir()
    assert (user_path("~nosuchuser/a"), user_path("~/a")) == (Path("~nosuchuser/a"), Path.home() / "a")
