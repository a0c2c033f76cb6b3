"""The index and its queries, held against a plain float64 search of the files."""

import json
import os
import shutil
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from conftest import DEVICES, needs
from feature_files import ENCODER, corner, put_slide

from slidewise.engine import Observer, SlidewiseError, Store, export
from slidewise.engine.core.atomic import writer_name
from slidewise.engine.core.progress import code_of
from slidewise.engine.store.records import write_record
from slidewise.probes.search import Archive, Indexing, build, build_index, catalogue, quantiser, recall, searcher
from slidewise.probes.search.index import Effort, read_index
from slidewise.probes.search.shortlist import without

faiss = needs("faiss")
WIDTH, TILES = 24, 150
KINDS = ("none", "exact", "compressed")


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    """Few queries, and a least effort that leaves most of a small store unread."""
    monkeypatch.setattr(recall, "QUERIES", 30)
    monkeypatch.setattr(recall, "EXACT_QUERIES", 5)
    monkeypatch.setattr(recall, "SPOT_QUERIES", 10)
    monkeypatch.setattr(quantiser, "ITERATIONS", 3)
    for module in (recall, searcher):
        monkeypatch.setattr(module, "LEAST_EFFORT", Effort(128, 16))


def features(seed, tiles=TILES, width=WIDTH):
    """Overlapping clusters that all slides share, at lengths that must not count."""
    centres, rng = np.random.default_rng(0).normal(size=(12, width)), np.random.default_rng([1, seed])
    rows = centres[rng.integers(12, size=tiles)] + 0.7 * rng.normal(size=(tiles, width))
    return (rows * rng.uniform(0.5, 4, (tiles, 1))).astype(np.float32)


def make(root, kind, slides=6, dtype="float32", **settings):
    for number in range(slides):
        put_slide(root, f"site/s{number}", features(number), f"p{number // 2}", dtype)
    return None if kind == "none" else build_index(root, settings=Indexing(kind=kind, **settings))


def brute(root, vector, k=10, left_out=()):
    found = []
    for slide in Store(root).slides():
        rows = np.asarray(slide.features, np.float64)
        scores = rows @ vector / np.linalg.norm(rows, axis=1) / np.linalg.norm(vector)
        found += [(-score, slide.id, row) for row, score in enumerate(scores) if slide.id not in left_out]
    return {(slide, row): -score for score, slide, row in sorted(found)[:k]}


def keys(hits):
    return [(hit.slide, hit.row) for hit in hits]


@pytest.mark.parametrize(("kind", "dtype"), [("none", "float16"), ("exact", "float32"), ("compressed", "float16")])
def test_hits_are_those_of_a_plain_search(tmp_path, kind, dtype):
    make(tmp_path, kind, dtype=dtype)
    archive, shares = Archive(tmp_path), []
    assert len(archive.unindexed) == (6 if kind == "none" else 0)
    for exclude, left_out in {None: [], "slide": ["site/s2"], "patient": ["site/s2", "site/s3"]}.items():
        for row in range(0, TILES, 20):
            x, y = corner(row)
            hits = archive.at("site/s2", x + 255, y + 255, 10, exclude)
            truth = brute(tmp_path, features(2)[row].astype(dtype).astype(float), 900, left_out)
            assert [hit.score for hit in hits] == pytest.approx([truth[key] for key in keys(hits)], abs=1e-6)
            assert [(hit.x, hit.y) for hit in hits] == [corner(hit.row) for hit in hits]
            assert exclude or keys(hits)[0] == ("site/s2", row)
            assert kind == "compressed" or keys(hits) == list(truth)[:10]
            shares.append(len(set(keys(hits)) & set(list(truth)[:10])) / 10)
    assert np.mean(shares) >= 0.95
    assert keys(archive.like_vector(features(9)[0], 5000)) == list(brute(tmp_path, features(9)[0].astype(float), 900))


def test_the_printed_recall_is_true_and_never_counts_the_query(tmp_path, monkeypatch):
    """With tuning held back, the index misses many, and must say so."""
    monkeypatch.setattr(recall, "MOST_EFFORT", Effort(1, 1))
    monkeypatch.setattr(recall, "QUERIES", 150)
    for module in (recall, searcher):
        monkeypatch.setattr(module, "LEAST_EFFORT", Effort(11, 11))
    rows = np.random.default_rng(0).normal(size=(300, WIDTH)).astype(np.float32)
    put_slide(tmp_path, "s", rows)
    said = []
    [printed] = build_index(tmp_path, settings=Indexing("compressed"), observer=said.append).recalls
    assert "low-recall" in map(code_of, said)
    assert any("measure the index's recall" in message for message in said)
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    truth, archive = np.argsort(-unit @ unit.T)[:, 1:11], Archive(tmp_path)
    found = [np.isin(truth[row], [hit.row for hit in archive.like_vector(rows[row], 11)]) for row in range(0, 300, 2)]
    assert printed.recall == pytest.approx(np.mean(found), abs=0.05)
    assert printed.recall < 0.9


@pytest.mark.parametrize("kind", KINDS)
def test_exclusion_looks_past_a_patient_who_owns_the_neighbourhood(tmp_path, kind):
    for number in range(2):
        put_slide(tmp_path, f"own{number}", 20 + features(number, 900), "same")
    make(tmp_path, kind, 2)
    hits = Archive(tmp_path).at("own0", 0, 0, exclude="patient")
    assert len(hits) == 10
    assert len(set(keys(hits)) & set(brute(tmp_path, 20.0 + features(0, 900)[0], 10, ["own0", "own1"]))) >= 9


@pytest.mark.parametrize("kind", KINDS)
def test_an_open_archive_follows_the_store(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(catalogue, "CLOCK_TICK_NS", 0)  # so that only the folders' dates tell
    make(tmp_path, kind)
    archive, store = Archive(tmp_path), Store(tmp_path)
    put_slide(tmp_path, "site/s0", features(10))
    put_slide(tmp_path, "new/n", features(11))
    store.features_path(ENCODER, "site/s1").unlink()
    write_record(store.record_path("site/s2"), replace(store.record("site/s2"), fingerprint="rescanned"))
    write_record(store.record_path("site/s3"), replace(store.record("site/s3"), patient="p2"))
    for updated in (False, True):
        for seed in (0, 1, 2):
            hits = archive.like_vector(features(seed)[5], 50)
            assert len(hits) == 50
            assert hits[0].score < 0.99
            assert not {"site/s1", "site/s2"} & {hit.slide for hit in hits}
        assert keys(archive.like_vector(features(10)[5], 1)) == [("site/s0", 5)]
        assert keys(archive.like_vector(features(11)[7], 1)) == [("new/n", 7)]
        assert {hit.slide for hit in archive.at("site/s4", 0, 0, 99, "patient")} == {"site/s0", "new/n"}
        with pytest.raises(SlidewiseError, match="out of date"):
            archive.at("site/s2", 0, 0)
        if kind != "none" and not updated:
            report = build_index(tmp_path)
            assert (report.kind, report.added, report.removed, report.rebuilt) == (kind, 2, 3, None)
            assert (report.tiles, archive.unindexed) == (5 * TILES, {})


def test_a_file_written_over_in_place_never_answers_with_its_old_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "CLOCK_TICK_NS", 0)
    make(tmp_path, "exact")
    archive = Archive(tmp_path)
    with h5py.File(Store(tmp_path).features_path(ENCODER, "site/s0"), "r+") as file:
        file["features"][:] = file["features"][:][::-1]
    assert keys(archive.like_vector(features(0)[0], 1)) == [("site/s0", TILES - 1)]


def test_new_slides_keep_the_quantiser_until_the_store_outgrows_it(tmp_path):
    def centres():
        index = read_index(report.path).faiss
        ivf = faiss.downcast_index(index.index)
        return ivf.quantizer.reconstruct_n(0, ivf.nlist).tolist()

    report = make(tmp_path, "compressed", 4)
    first, written = centres(), report.path.stat().st_ino
    assert (build_index(tmp_path).recalls, report.path.stat().st_ino) == (report.recalls, written)
    put_slide(tmp_path, "more", features(7))
    report = build_index(tmp_path)
    assert (report.added, report.rebuilt, centres()) == (1, None, first)
    assert {each.among for each in report.recalls} == {"all", "added"}
    put_slide(tmp_path, "many", features(8, 2000))
    assert "grown" in build_index(tmp_path).rebuilt
    assert centres() != first


def test_slides_from_elsewhere_make_it_train_again(tmp_path):
    make(tmp_path, "compressed", 4)
    strange = 1 + 0.01 * features(7, 900)  # all within one of the old codes
    put_slide(tmp_path, "strange", strange)
    report = build_index(tmp_path)
    assert "unlike" in report.rebuilt
    assert report.recall >= 0.9


def test_small_changes_keep_the_measured_recall_until_they_add_up(tmp_path):
    first, said = make(tmp_path, "compressed"), []
    put_slide(tmp_path, "more", features(7, 30))
    report = build_index(tmp_path, observer=said.append)
    assert (report.added, report.unmeasured, report.recalls) == (1, 30, first.recalls)
    assert not [message for message in said if "measure the index's recall" in message]
    assert keys(Archive(tmp_path).like_vector(features(7, 30)[3], 1)) == [("more", 3)]
    Store(tmp_path).features_path(ENCODER, "more").unlink()
    report = build_index(tmp_path)
    assert (report.removed, report.unmeasured) == (1, 0)


def test_a_small_addition_that_the_index_serves_badly_is_measured(tmp_path):
    make(tmp_path, "compressed")
    put_slide(tmp_path, "strange", 1 + 0.01 * features(7, 45))  # under 5% of the tiles, and all within one code
    report = build_index(tmp_path)
    assert (report.unmeasured, report.recall >= 0.9) == (0, True)


def test_the_inputs_that_an_index_lacks_are_named(tmp_path):
    make(tmp_path, "none", 2)
    Store(tmp_path).features_path(ENCODER, "site/s1").unlink()
    said = []
    build_index(tmp_path, observer=said.append)
    [warning] = [message for message in said if code_of(message) == "left-out"]
    assert "site/s1" in warning
    assert "site/s0" not in warning


def test_the_recall_can_be_measured_on_request(tmp_path):
    make(tmp_path, "exact")
    put_slide(tmp_path, "more", features(7, 5))
    assert [build_index(tmp_path, settings=Indexing(measure=asked)).unmeasured for asked in (False, True)] == [5, 0]


def test_a_point_finds_its_tile_where_tiles_are_not_square(tmp_path):
    put_slide(tmp_path, "s", features(0, 300), tile_height=100)
    archive = Archive(tmp_path)
    for x, y in np.random.default_rng(0).integers((512, 300), size=(40, 2)).tolist():
        tile = archive.tile_at("s", x, y)[0]
        assert (tile.x, tile.y) == (x // 256 * 256, y // 100 * 100)


def test_a_store_that_grows_large_gets_a_compressed_index(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "EXACT_VALUES", TILES * WIDTH)
    assert make(tmp_path, "auto", 1).kind == "exact"
    assert make(tmp_path, "auto", 2).kind == "compressed"


@pytest.mark.parametrize(("tiles", "width"), [(1, 5), (7, 1), (40, 197)])
def test_any_size_can_be_compressed(tmp_path, tiles, width):
    put_slide(tmp_path, "s", features(0, tiles, width))
    assert build_index(tmp_path, settings=Indexing("compressed")).recall >= 0.95
    assert len(Archive(tmp_path).at("s", 0, 0, 50)) == tiles
    assert Archive(tmp_path).at("s", 0, 0, exclude="slide") == []


def test_equal_tiles_come_in_order_and_zero_rows_score_zero(tmp_path):
    for name in "ba":
        put_slide(tmp_path, name, np.concatenate([np.ones((3, WIDTH)), np.zeros((1, WIDTH))]))
    assert build_index(tmp_path).recall == 1
    hits = Archive(tmp_path).like_vector(np.ones(WIDTH))
    assert keys(hits) == [(name, row) for name in "ab" for row in range(3)] + [("a", 3), ("b", 3)]
    assert hits[-1].score == 0
    assert keys(Archive(tmp_path).at("b", *corner(2), 2)) == [("b", 2), ("a", 0)]


@pytest.mark.parametrize("kind", ["none", "exact"])
def test_similar_slides_and_the_similarity_map(tmp_path, kind):
    make(tmp_path, kind)
    archive, units = Archive(tmp_path), [torch.nn.functional.normalize(torch.tensor(features(n))) for n in range(6)]
    scores = {f"site/s{n}": torch.cosine_similarity(units[0].mean(0), units[n].mean(0), 0).item() for n in range(1, 6)}
    hits = archive.similar_slides("site/s0")
    assert [hit.slide for hit in hits] == sorted(scores, key=scores.get, reverse=True)
    assert {hit.slide: hit.score for hit in hits} == pytest.approx(scores, abs=1e-5)
    assert {hit.patient for hit in archive.similar_slides("site/s0", exclude="patient")} == {"p1", "p2"}
    assert archive.similarity_map("site/s3", features(0)[4]) == pytest.approx(units[3] @ units[0][4], abs=1e-6)


def test_a_stopped_build_leaves_the_old_index_and_goes_on(tmp_path, monkeypatch):
    path = make(tmp_path, "exact", 2).path
    before = path.read_bytes()
    make(tmp_path, "none", 6)
    monkeypatch.setattr(build, "CHECKPOINT_S", -1)
    monkeypatch.setattr(build, "SAVED_TILES_A_SECOND", np.inf)

    class StopAtTheThirdSlide(Observer):
        def progress(self, tiles, slides, total_slides, fraction):
            if slides == 3:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_index(tmp_path, observer=StopAtTheThirdSlide())
    assert (path.read_bytes(), len(Archive(tmp_path).unindexed)) == (before, 4)
    (tmp_path / f".{path.name}.{writer_name(2**22 + 1)}.tmp").write_bytes(before[:99])  # of a process that was killed
    report = build_index(tmp_path)
    assert (report.added, report.tiles, report.recall, report.resumed) == (2, 6 * TILES, 1, True)
    assert [file.name for file in tmp_path.iterdir() if file.is_file()] == [path.name]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-99], lambda b: b[:200] + b"\xff\x00\xff" + b[203:]])
def test_a_damaged_index_is_refused_and_built_again(tmp_path, damage):
    path = make(tmp_path, "exact", 1).path
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SlidewiseError, match="is damaged"):
        Archive(tmp_path)
    assert len(Archive(tmp_path, exact=True).at("site/s0", 0, 0)) == 10
    assert "damaged" in build_index(tmp_path).rebuilt


def test_a_newer_format_is_left_alone(tmp_path):
    path = make(tmp_path, "exact", 1).path
    path.write_bytes((content := path.read_bytes())[:-20] + struct.pack("<I", 2) + content[-16:])
    for use in (Archive, build_index):
        with pytest.raises(SlidewiseError, match="newer Slidewise"):
            use(tmp_path)


def test_the_index_is_plain_faiss_and_disturbs_nothing(tmp_path):
    make(root := tmp_path / "store", "none")
    before = Store(root).status()
    assert faiss.read_index(str(build_index(root).path)).ntotal == 6 * TILES
    Store(root).sweep()
    assert (Store(root).encoders, Store(root).status(), export(root, "parquet", tmp_path / "out")) == (
        [ENCODER],
        before,
        6,
    )
    assert Archive(shutil.copytree(root, tmp_path / "copy")).unindexed == {}


def test_unreadable_and_recompressed_files(tmp_path):
    make(tmp_path, "none", 3)
    Store(tmp_path).features_path(ENCODER, "site/s0").write_bytes(b"not HDF5")
    with h5py.File(Store(tmp_path).features_path(ENCODER, "site/s1"), "r+") as file:
        del file["features"]
        file.create_dataset("features", data=features(1), compression="gzip")
    report, archive = build_index(tmp_path), Archive(tmp_path)
    assert list(report.unreadable) == list(archive.unreadable) == ["site/s0"]
    assert keys(archive.at("site/s1", *corner(120), 1)) == [("site/s1", 120)]


def test_mixed_settings_and_nan_are_refused(tmp_path):
    make(tmp_path, "none", 2)
    with h5py.File(path := Store(tmp_path).features_path(ENCODER, "site/s1"), "r+") as file:
        file["features"][3, 3] = np.nan
    with pytest.raises(SlidewiseError, match="site/s1 are NaN"):
        build_index(tmp_path)
    with h5py.File(path, "r+") as file:
        file.attrs["provenance"] = json.dumps(json.loads(file.attrs["provenance"]) | {"settings": {"mpp": 2}})
    with pytest.raises(SlidewiseError, match="different settings"):
        Archive(tmp_path)


def test_bad_queries_name_their_fault(tmp_path):
    put_slide(tmp_path, "s", features(0))
    archive = Archive(tmp_path)
    for message, ask in {
        "no slide 't'": lambda: archive.at("t", 0, 0),
        "no slide '../s'": lambda: archive.similar_slides("../s"),
        "No tile of s covers 0, 600 .* nearest is at 0, 256": lambda: archive.at("s", 0, 600),
        "no place": lambda: archive.at("s", np.nan, 0),
        "k must be": lambda: archive.at("s", 0, 0, 0),
        "exclude must be": lambda: archive.at("s", 0, 0, exclude="site"),
        "does not know the patient of s": lambda: archive.at("s", 0, 0, exclude="patient"),
        "name the slide": lambda: archive.like_vector(np.ones(WIDTH), exclude="slide"),
        r"shape \(24,\), not \(3,\)": lambda: archive.like_vector(np.ones(3)),
        "all zero": lambda: archive.like_vector(np.zeros(WIDTH)),
        "query are NaN": lambda: archive.like_vector(np.full(WIDTH, np.inf)),
        "uint8": lambda: archive.like_image(np.zeros((8, 8, 3))),
        "Cannot use .*none.png": lambda: archive.like_image(tmp_path / "none.png"),
    }.items():
        with pytest.raises(SlidewiseError, match=message):
            ask()


def test_without_faiss_only_the_index_is_lost(tmp_path, monkeypatch):
    make(tmp_path, "exact", 1)
    monkeypatch.setitem(sys.modules, "faiss", None)
    for use in (build_index, Archive):
        with pytest.raises(SlidewiseError, match="`cpu` extra"):
            use(tmp_path)
    assert len(Archive(tmp_path, exact=True).at("site/s0", 0, 0)) == 10


def test_threads_share_an_archive_while_slides_come_and_go(tmp_path):
    make(tmp_path, "compressed", 3)
    archive, open_files = Archive(tmp_path), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda row: archive.at("site/s0", *corner(row), 30), range(60))
        for seed in (20, 21):
            put_slide(tmp_path, "site/s1", features(seed))
        Store(tmp_path).features_path(ENCODER, "site/s2").unlink()
        assert [(keys(hits)[0], len(hits)) for hits in answers] == [(("site/s0", row), 30) for row in range(60)]
    assert len(os.listdir("/proc/self/fd")) <= open_files + 1  # noqa: PTH208


def test_clearing_runs_of_a_bitmap():
    rng = np.random.default_rng(0)
    for _ in range(200):
        bits, runs = rng.integers(2, size=64, dtype=np.uint8), rng.integers(0, 32, (3, 2)).tolist()
        cleared = without(np.packbits(bits, bitorder="little"), runs)
        for first, count in runs:
            bits[first : first + count] = 0
        assert (np.unpackbits(cleared, bitorder="little") == bits).all()


@pytest.mark.parametrize("in_torch", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_a_device_files_each_tile_where_faiss_would(tmp_path, device, in_torch, monkeypatch):
    if in_torch:  # as on a GPU
        monkeypatch.setattr(build, "choose_array_device", torch.device)
    report = make(tmp_path, "compressed", 3, device=device.partition(":")[0])
    ours, theirs = read_index(report.path).faiss, read_index(report.path).faiss
    theirs.reset()
    rows = np.concatenate([features(number) for number in range(3)])
    theirs.add(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    decoded = [faiss.downcast_index(index.index).reconstruct_n(0, len(rows)) for index in (ours, theirs)]
    assert np.isclose(*decoded, atol=1e-5).all(1).mean() > 0.99
    assert (report.device, report.recall >= 0.9) == (device.partition(":")[0], True)
