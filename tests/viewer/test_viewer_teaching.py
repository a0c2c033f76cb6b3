"""Teaching by clicking, without a browser: the journal, the table, the classifier and the survey."""

import csv
import io

import numpy as np
import pytest
from bag_stores import put_bag
from conftest import needs
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from slidewise.engine import SlidewiseError, Store
from slidewise.probes import from_store

needs("fastapi")

from slidewise.viewer import survey, teaching  # noqa: E402
from slidewise.viewer.catalog import Catalog  # noqa: E402
from slidewise.viewer.journal import Change, Journal, Tile  # noqa: E402
from slidewise.viewer.teaching import Teaching  # noqa: E402

SLIDES = ["-1", "007", "7", "a/b", "c", "d", "e"]
NAMES = ["+ve", 'a, "b"; 腺癌', "1"]


@pytest.fixture
def catalog(tmp_path):
    rng = np.random.default_rng(0)
    for number, name in enumerate(SLIDES):
        put_bag(tmp_path / "store", name, rng.normal(3, 1, (40, 8)), patient=f"P{number // 2}")
    return Catalog(Store(tmp_path / "store"))


@pytest.fixture
def taught(catalog, tmp_path):
    taught = Teaching(catalog, tmp_path / "labels.jsonl")
    for name in NAMES:
        taught.add_class(name)
    for slide in SLIDES[:4]:
        entry = catalog.entry(slide)
        for row in range(6):
            taught.label(entry, *entry.coords[row].tolist(), NAMES[row % 3])
    return taught


def labels_of(taught):
    return sorted(taught.state()["labels"])


def test_the_classifier_and_the_survey_agree_with_scikit_learn(catalog, taught):
    store = catalog.store
    examples = np.concatenate([store[slide].features[:6] for slide in SLIDES[:4]])
    reference = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8)).fit(examples, np.arange(24) % 3)
    expected = {slide: reference.predict_proba(store[slide].features) for slide in SLIDES}
    assert np.allclose(taught.probabilities(catalog.entry("e")).rows, expected["e"], atol=2e-3)

    found = taught.survey(NAMES[1])
    assert found["progress"] == 1
    assert dict(found["shares"]) == {slide: np.mean(rows.argmax(1) == 1) for slide, rows in expected.items()}
    candidates = []
    for slide, rows in expected.items():
        margins = np.diff(np.sort(np.log(rows))[:, -2:])[:, 0]
        unlabelled = [row for row in np.argsort(margins) if row >= 6 or slide not in SLIDES[:4]]
        candidates += [(margins[row], slide, *store[slide].coords[row].tolist()) for row in unlabelled[:2]]
    offered = {(tile["slide"], tile["x"], tile["y"]) for tile in found["tiles"]}
    assert offered == {candidate[1:] for candidate in sorted(candidates)[: survey.OFFERED_TILES]}


def test_the_table_is_what_the_probes_and_the_viewer_read(catalog, taught, tmp_path):
    table = tmp_path / "table.csv"
    table.write_bytes(taught.table())
    cells = [cell for row in csv.reader(io.StringIO(table.read_text("utf-8-sig"))) for cell in row]
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]
    dataset = from_store(catalog.store, table)
    read = [(dataset.slides[row], *dataset.places.table[row, 1:].tolist(), dataset.labels[row]) for row in range(24)]
    assert len(dataset) == 24 and sorted(read) == labels_of(taught)

    fresh = Teaching(catalog, tmp_path / "fresh.jsonl")
    assert fresh.load_table("table.csv", table.read_bytes(), False)["conflicts"] == 0
    assert labels_of(fresh) == labels_of(taught)
    fresh.undo()
    assert fresh.state()["classes"] == []


def test_a_table_never_replaces_a_click_unasked(taught):
    before = labels_of(taught)
    table = b"Slide ID;X;Y;Class\n007;0;0;1\nc;0;0;+VE\nc;1;1;1\nnone;0;0;1\n"
    loaded = taught.load_table("mine.csv", table, False)
    assert loaded["conflicts"] == 1 and labels_of(taught) == sorted([*before, ("c", 0, 0, "+ve")])
    assert "'none'" in loaded["notes"][1] and "Left out 1 row" in loaded["notes"][2]
    taught.load_table("mine.csv", table, True)
    assert ("007", 0, 0, "1") in labels_of(taught)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"slide_id,label\nc,x\n", "mine.csv labels no tiles"),
        (b"slide_id,x,y,label\nc,0,0,x\nc,0,0,y\n", "^mine.csv, row 3 .* second label"),
        (b"slide_id,x,y,label\nc,0.5,0,x\n", "whole level-0 pixels"),
        (b"slide_id,x,y,label\nc,0,0,x\nc,16,0,x\n", "at most 20 classes and 25 labels"),
        (b"\x89PNG\0\xff", "mine.csv"),
    ],
)
def test_a_bad_table_changes_nothing(taught, table, message, monkeypatch):
    monkeypatch.setattr(teaching, "MAX_LABELS", 25)
    before = taught.state()
    with pytest.raises(SlidewiseError, match=message):
        taught.load_table("mine.csv", table, True)
    assert taught.state() == before


@pytest.mark.parametrize("name", ["", " ", "NA", "#REF!", "+VE", "1.0", "'=a", "a\u200bb", "x" * 121])
def test_a_name_that_a_table_would_change_is_refused(taught, name):
    with pytest.raises(SlidewiseError):
        taught.add_class(name)


def test_labels_wait_for_a_slide_that_is_gone_or_has_changed(catalog, taught, tmp_path):
    before = labels_of(taught)
    store = catalog.store
    store.features_path("enc", "7").rename(tmp_path / "7.h5")
    store.features_path("enc", "007").replace(store.features_path("enc", "7"))  # another image under its name
    store.record_path("7").unlink()
    state = taught.state()
    assert len(state["labels"]) == 12 and "6 labels on 7," in state["notes"][0] and "on 007," in state["notes"][1]
    assert b'\n"7"' not in taught.table() and b'\n"007"' in taught.table()
    store.features_path("enc", "7").replace(store.features_path("enc", "007"))
    (tmp_path / "7.h5").rename(store.features_path("enc", "7"))
    assert labels_of(taught) == before


def test_two_viewers_and_a_restart_see_every_change_and_undo_takes_each_back(catalog, taught, tmp_path):
    other = Teaching(catalog, tmp_path / "labels.jsonl")
    rng = np.random.default_rng(0)
    entry = catalog.entry("c")
    history = []
    for step in range(40):
        state = taught.state()
        names = [each["name"] for each in state["classes"]]
        kind = rng.integers(6) if names else 0
        if kind == 0:
            taught.add_class(f"new {step}")
        elif kind == 1:
            taught.rename_class(names[0], f"renamed {step}")
        elif kind == 2:
            taught.remove_class(names[-1])
        else:
            taught.label(entry, *entry.coords[rng.integers(4)].tolist(), [*names, None][rng.integers(len(names) + 1)])
        if taught.state()["revision"] != state["revision"]:
            history.append((sorted(names), sorted(state["labels"])))
        assert labels_of(other) == labels_of(taught)
    assert labels_of(Teaching(catalog, tmp_path / "labels.jsonl")) == labels_of(taught)
    last = labels_of(taught)
    for names, labels in reversed(history):
        taught.undo()
        assert (sorted(each["name"] for each in other.state()["classes"]), labels_of(other)) == (names, labels)
    for _ in history:
        taught.redo()
    assert labels_of(other) == last


def test_undo_never_spoils_the_work_of_another_viewer(tmp_path):
    mine, theirs = (Journal(tmp_path / "labels.jsonl") for _ in range(2))
    tiles = [Tile("a", x, 0, "fingerprint", 16) for x in range(4)]
    mine.write(Change(labels=[(tiles[0], "tumour")]))
    mine.write(Change(labels=[(tiles[1], "tumour")]))
    mine.write(Change(rename=("tumour", "stroma")))
    mine.write(Change(labels=[(tiles[2], "stroma")]))
    mine.write(Change(labels=[(tiles[3], "stroma")]))
    theirs.write(Change(labels=[(tiles[3], "tumour")]))
    with pytest.raises(SlidewiseError, match="another viewer"):
        mine.undo()
    mine.undo()
    with pytest.raises(SlidewiseError, match="another viewer"):  # it would merge the two classes
        mine.undo()
    assert Journal(mine.path).labels == {tiles[0]: "stroma", tiles[1]: "stroma", tiles[3]: "tumour"}


def test_removing_a_class_takes_no_label_that_the_page_did_not_count(catalog, taught):
    for slide in SLIDES[:4]:
        catalog.store.features_path("enc", slide).unlink()
    assert [(each["tiles"], each["saved"]) for each in taught.state()["classes"]] == [(0, 8)] * 3
    with pytest.raises(SlidewiseError, match="has gained labels"):
        taught.remove_class("1", saved=7)
    taught.remove_class("1", saved=8)
    assert [each["name"] for each in taught.state()["classes"]] == NAMES[:2]


def test_a_damaged_or_deleted_journal_costs_no_other_label(tmp_path):
    path = tmp_path / "labels.jsonl"
    tiles = [Tile("a", x, 0, "fingerprint", 16) for x in range(3)]
    Journal(path).write(Change(labels=[(tiles[0], "x")]))
    path.write_bytes(path.read_bytes() + b'{"labels": [[["a", 9')  # a crash in the middle of a line
    journal = Journal(path)
    journal.write(Change(labels=[(tiles[1], "x")]))
    assert list(Journal(path).labels) == tiles[:2] and journal.damaged_lines == 1
    path.unlink()
    journal.write(Change(labels=[(tiles[2], "x")]))
    assert list(Journal(path).labels) == tiles


def test_a_journal_that_cannot_be_kept_is_an_error(tmp_path):
    for name, message in {"labels.csv": "must end in .jsonl", "other.jsonl": "is not a journal"}.items():
        (tmp_path / name).write_text('{"precious": 1}\n')
        with pytest.raises(SlidewiseError, match=message):
            Journal(tmp_path / name)
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "no folder" / "labels.jsonl")
    journal = Journal(tmp_path / "link.jsonl")
    with pytest.raises(SlidewiseError, match=r"Cannot write .*--journal"):
        journal.write(Change(add=["x"]))
    assert journal.classes == {} and not journal.can_undo
