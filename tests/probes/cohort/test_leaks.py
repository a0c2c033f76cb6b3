"""No command that splits puts a patient, a slide or a copy on two sides."""

import csv
import json
import shutil
from collections import defaultdict

import numpy as np
import openpyxl
import pytest
from bag_stores import WIDTH, cohort, invoke, marked_bag, put_bag, read_csv
from PIL import Image

from slidewise.cli.mil import mil
from slidewise.engine import SlidewiseError, Store
from slidewise.engine.core.progress import Observer
from slidewise.probes import Protocol, from_arrays, from_store
from slidewise.probes.cohort import splits
from slidewise.probes.dense.examples import find_examples
from slidewise.probes.dense.settings import Classify
from slidewise.probes.dense.splitting import divide
from slidewise.probes.mil import Mil
from slidewise.probes.mil.labelled import gather, make_folds
from slidewise.probes.study.config import read_study
from slidewise.probes.study.holdout import hold_out

PATIENTS, EACH = 16, 3
NAMES = [f"s{number:02d}" for number in range(PATIENTS * EACH)]  # slide n is patient n // EACH's
SPELLINGS = [
    ["{}", "{:03d}", "{}.0", " {} ", "'{:04d}"],
    ["P{}", "p{}", "P-{:02d}", "p_{:03d}", "P\u00a0{}"],
    ["TCGA-A6-{:04d}", "tcga-a6-{:04d}", "TCGA.A6.{:04d}", "TCGA-A6-{:04d}-01A"],
]
PATIENT_HEADERS = ["patient_id", "PatientID", "Patient Number", "subject_id", "Participant", "bcr_patient_barcode"]
SLIDE_HEADERS = ["slide_id", "SlideID", "Slide", "FILENAME", "Slide Name"]


def patch(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)).save(path)


def finetune_split(data, **settings):
    found = find_examples(data, data / "out", Classify(**settings))
    divide(found, Classify(**settings))
    return {example.id: example.split for example in found.examples}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The same names as the slides of a store, and as patch images."""
    root = tmp_path_factory.mktemp("leaks")
    for number, name in enumerate(NAMES):
        put_bag(root / "store", name, np.full((2, WIDTH), number, np.float32))
        patch(root / f"images/{name}.png", number)
    return root


def respelt_tables(folder, rng):
    """One table or two, with ids, headers, order and delimiters drawn at random."""
    spellings = SPELLINGS[rng.integers(len(SPELLINGS))]

    def spelt(patient):
        return str(rng.choice(spellings)).format(patient + 1)

    slides = [
        {"slide": name + rng.choice(["", ".png"]), "patient": spelt(n // EACH), "label": "ab"[n // EACH % 2], "case": n}
        for n, name in enumerate(NAMES)
    ]
    patients = [{"patient": spelt(n), "label": "ab"[n % 2]} for n in range(PATIENTS)]
    layouts = [
        [(slides, "slide patient label")],
        [(slides, "slide patient case label")],
        [(slides, "slide patient case"), (patients, "patient label")],
        [(slides, "slide case"), (slides, "case patient label")],
    ]
    paths = []
    for rows, roles in layouts[rng.integers(len(layouts))]:
        headers = {"slide": rng.choice(SLIDE_HEADERS), "patient": rng.choice(PATIENT_HEADERS)}
        headers |= {"case": rng.choice(["case_id", "Case"]), "label": rng.choice(["label", "Class"])}
        roles = rng.permutation(roles.split())
        paths.append(folder / f"{len(paths)}.csv")
        with paths[-1].open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=rng.choice([",", ";", "\t"]))
            writer.writerow([rng.choice([str.upper, str])(headers[role]) for role in roles])
            writer.writerows([rows[n][role] for role in roles] for n in rng.permutation(len(rows)))
    return paths[:: rng.choice([1, -1])]


def probe_sets(data, tables, seed):
    dataset = from_store(data / "store", tables)
    plan = splits.design(dataset, Protocol(seed=seed))
    labels = dataset.labels.codes
    drawn = splits.draw(labels, plan, (0.1, 0.7), (seed, 0)) + splits.folds(labels, plan, 4, seed)
    # Retrieval and robustness draw no test set: each query leaves out its own group.
    drawn.append([np.flatnonzero(plan.blocks == group) for group in np.unique(plan.blocks)])
    return [[dataset.slides.take(rows).names for rows in split] for split in drawn]


def mil_sets(data, tables, seed):
    bags = gather(Store(data / "store"), tables, ["enc"])
    return [[bags.dataset.slides.take(rows).names for rows in fold] for fold in make_folds(bags, Mil(seed=seed))[1]]


def finetune_sets(data, tables, seed):
    sets = defaultdict(list)
    for name, split in finetune_split(data / "images", labels=tables, seed=seed, held_out=0.2 + seed % 2 / 10).items():
        sets[split].append(name)
    return [list(sets.values())]


def study_sets(data, tables, seed):
    file = tables[0].with_name("study.toml")
    listed = json.dumps(list(map(str, tables)))
    file.write_text(f"seed = {seed}\n[data]\ninputs = '{data / 'images'}'\nlabels = {listed}\n[runs.simclr]")
    holdout = hold_out(read_study(file), file.with_name("out"), Observer())
    sets = {split: [name for (_, name), own in holdout.splits.items() if own == split] for split in ("val", "test")}
    return [[[name for source in holdout.corpus.sources for name in source.patches], *sets.values()]]


@pytest.mark.parametrize("command", [probe_sets, mil_sets, finetune_sets, study_sets])
def test_no_spelling_of_ids_or_columns_puts_a_patient_on_two_sides(data, tmp_path, command):
    for seed in range(20):
        for sets in command(data, respelt_tables(tmp_path, np.random.default_rng(seed)), seed):
            patients = [{int(name[1:3]) // EACH for name in names} for names in sets]
            assert len(patients) > 1 and all(patients), seed
            assert sum(map(len, patients)) == len(set().union(*patients)), seed


def test_arrays_follow_the_same_rules_for_patients():
    dataset = from_arrays(np.ones((5, 1)), patients=["007", 7, 7.0, "NA", "NA"], slides=[*"abcd", "TCGA-A6-2686-01Z"])
    assert dataset.patients.tolist() == ["007", "007", "007", None, "TCGA-A6-2686"] and dataset.sites[4] == "A6"
    with pytest.raises(SlidewiseError, match="Some rows have no label"):
        from_arrays(np.ones((3, 1)), ["a", "b", "[Not Available]"]).check_classes()


@pytest.mark.parametrize("bag", ["slide", "patient"])
def test_one_slide_under_two_ids_stays_on_one_side(tmp_path, bag):
    store, labels = cohort(tmp_path, 12)
    for number in range(12):  # as when two stores are merged
        shutil.copy(store / f"enc/s{number:02d}a.h5", store / f"enc/twin{number}.h5")
    labels.write_text(labels.read_text() + "".join(f"q{n},twin{n},c{n % 2}\n" for n in range(12)))
    bags = gather(Store(store), labels, ["enc"], bag)
    for fold in make_folds(bags, Mil())[1]:
        files = [{bags.bags["enc"][row].pieces[0].file.provenance["fingerprint"] for row in rows} for rows in fold]
        assert sum(map(len, files)) == 12
    assert splits.design(from_store(store, labels), Protocol()).groups.max() + 1 == 12
    (tmp_path / "split.csv").write_text("train,test\ns00a,twin0\ns01a,s03a")
    with pytest.raises(SlidewiseError, match=r"leaks.*more than one id: s00a, twin0"):
        splits.design(from_store(store, labels, split_file=tmp_path / "split.csv"), Protocol())


def test_probe_and_finetune_read_the_same_folders_and_drop_the_same_copy(tmp_path, embedder):
    for number in range(18):
        patch(
            tmp_path / "set" / ("train", "val2017", "testA")[number // 6] / "ab"[number % 2] / f"{number}.png", number
        )
    shutil.copy(tmp_path / "set/testA/a/12.png", tmp_path / "set/train/a/copy.png")
    expected = finetune_split(tmp_path / "set")
    assert len(expected) == 18 and expected["testA/a/12.png"] == "test"
    embedder.embed(tmp_path / "set", tmp_path / "store")
    for _ in ("with the files", "without them"):
        dataset = from_store(tmp_path / "store")
        assert {dataset.place(row): dataset.splits[row] for row in range(len(dataset))} == expected
        assert "train/a/copy.png" in dataset.notes[0]
        shutil.rmtree(tmp_path / "set", ignore_errors=True)


def test_finetune_keeps_a_named_patients_slides_together(tmp_path):
    for number in range(40):
        patch(tmp_path / "ab"[number % 2] / f"patient{number // 4}_slide{number % 4}_tile_7.jpg", number)
    for seed in range(5):
        sides = defaultdict(set)
        for name, split in finetune_split(tmp_path, seed=seed).items():
            sides[name[2:].partition("_")[0]].add(split)
        assert len(sides) == 10 and all(len(own) == 1 for own in sides.values())


@pytest.mark.parametrize("share", [0.15, 0.2, 0.3, 0.4, 0.45, 0.5])
def test_finetune_holds_out_the_share_that_is_asked_for(tmp_path, share):
    for number in range(40):
        patch(tmp_path / "ab"[number % 2] / f"{number}.png", number)
    assert list(finetune_split(tmp_path, held_out=share).values()).count("test") == round(40 * share)


def test_slides_in_train_and_test_folders_are_a_supplied_split(tmp_path):
    names = [f"{'train' if n < 8 else 'test'}/s{n}" for n in range(12)]
    for name in names:
        put_bag(tmp_path / "store", name, np.ones((2, WIDTH)))
    (labels := tmp_path / "labels.csv").write_text("slide_id,label\n" + "".join(f"s{n},{n % 2}\n" for n in range(12)))
    bags = gather(Store(tmp_path / "store"), labels, ["enc"])
    [fold] = make_folds(bags, Mil())[1]
    assert set(bags.dataset.slides.take(fold.test).names) == set(names[8:])
    assert splits.design(from_store(tmp_path / "store", labels), Protocol()).kind == "supplied"
    assert splits.design(from_store(tmp_path / "store", labels, split_column="none"), Protocol()).kind == "slide"


def test_a_table_of_tiles_keyed_by_file_name_labels_tiles(data, tmp_path):
    (tmp_path / "tiles.csv").write_text("filename,x,y,label\ns00.svs,16,0,a\ns01.svs,0,0,b")
    dataset = from_store(data / "store", tmp_path / "tiles.csv")
    assert [dataset.place(row) for row in range(len(dataset))] == ["s00 at 16, 0", "s01 at 0, 0"]


def test_a_feature_file_that_is_replaced_after_from_store_is_refused(tmp_path):
    store, labels = cohort(tmp_path, 4)
    dataset = from_store(store, labels)
    dataset.check_finite("enc")
    put_bag(store, "s01a", np.zeros((12, WIDTH)))
    with pytest.raises(SlidewiseError, match=r"s01a\.h5 was replaced"):
        dataset.check_finite("enc")


def test_two_label_columns_are_refused(data, tmp_path):
    options = ("--labels", "x.csv", "--label-column", "a", "--label-column", "b", "--out", tmp_path)
    done = invoke(mil, data / "store", *options)
    assert done.exit_code == 2 and "takes one value" in done.output


@pytest.mark.filterwarnings("ignore:Unknown extension")
def test_mil_runs_by_patient_on_tcgas_own_workbook(tmp_path, real_data):
    table = real_data / "tables/liu.xlsx"
    header, *rows = openpyxl.load_workbook(table, read_only=True).worksheets[0].iter_rows(values_only=True)
    cases = defaultdict(list)
    for row in rows:
        cases[row[header.index("MSI Status")]].append(row[0])
    rng = np.random.default_rng(0)
    for status, own in cases.items():
        for case in own[:6]:
            for name in (f"{case}-01Z-00-DX1.0540a027", f"{case.lower()}-01z-00-dx2.9af07b86"):
                put_bag(tmp_path / "store", name, marked_bag(status == "MSI-H", rng))
    options = ("--label-column", "MSI Status", "--map", "MSI-L=MSS", "--out", tmp_path / "run")
    done = invoke(mil, tmp_path / "store", "--labels", table, *options, "--epochs", 1, "--examples", 0)
    assert done.exit_code == 0 and "patients from 'TCGA Participant Barcode'" in done.output
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert (results["target"], results["cohort"]["class_counts"]) == ("MSI Status", {"MSI-H": 6, "MSS": 12})
    sides = {(row["fold"], row["slide_id"][:12].upper(), row["split"]) for row in read_csv(tmp_path / "run/splits.csv")}
    assert len(sides) == 5 * 18
