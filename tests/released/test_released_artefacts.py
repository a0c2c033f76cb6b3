"""What release 0.2.0 stored still opens, resumes and predicts as it did. README.md says how the files were written."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import released_jobs as jobs
from conftest import needs

from slidewise.engine import Observer, Store
from slidewise.probes.predict import predict
from slidewise.probes.search import Archive, build_index

ARCHIVE = Path(__file__).with_name("artefacts.tar.xz")
# Another processor rounds differently, and training steps magnify that.
AFTER_TRAINING = {"rel": 0.01, "abs": 0.002}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def expected(unpacked):
    return json.loads((unpacked / "expected.json").read_text())


@pytest.fixture
def take(unpacked, tmp_path, monkeypatch):
    """Work in a folder of the inputs. `take(NAME...)` copies artefacts into it, as if the user had moved them."""

    def copy(*names):
        for name in names:
            shutil.copytree(unpacked / name, tmp_path / name)

    copy("slides", "new_slides", "patches", "fields", "new_fields")
    for file in (*unpacked.glob("*.csv"), unpacked / "study.toml"):
        shutil.copy(file, tmp_path)
    monkeypatch.chdir(tmp_path)
    return copy


def contents_of(folder, pattern):
    files = {file: file.read_bytes() for file in Path(folder).rglob(pattern)}
    assert files
    return files


def assert_same_rows(rows, released, tolerance=1e-3):
    """Columns may have been added. The released ones hold what they held, to the rounding of another processor."""
    assert len(rows) == len(released)
    for row, old in zip(rows, released, strict=True):
        for column, text in old.items():
            if column == "path":
                assert Path(row[column]).name == Path(text).name
            elif row[column] != text:
                assert float(row[column]) == pytest.approx(float(text), rel=tolerance, abs=tolerance / 10), column


def assert_same_tables(folder, released):
    tables = list(released.rglob("*.csv"))
    assert len(tables) > 1
    for table in tables:
        assert jobs.read_table(table)
        assert_same_rows(jobs.read_table(Path(folder, table.relative_to(released))), jobs.read_table(table))


def assert_same_features(slide, released, least_cosine):
    """On the tiles that both have, since today's rule for tissue may keep others."""
    rows = {tuple(corner): row for row, corner in enumerate(released.coords.tolist())}
    shared = [(row, rows[corner]) for row, corner in enumerate(map(tuple, slide.coords.tolist())) if corner in rows]
    assert len(shared) > len(released) / 2
    for row, old_row in shared:
        new, old = slide.features[row].astype(float), released.features[old_row].astype(float)
        assert new @ old >= least_cosine * np.linalg.norm(new) * np.linalg.norm(old)


def assert_same_training(run, released):
    result = jobs.training_result(run)
    assert result["losses"] == pytest.approx(released["losses"], **AFTER_TRAINING)
    assert result["output"] == pytest.approx(released["output"], **AFTER_TRAINING)


class Steps(Observer):
    def __init__(self):
        super().__init__()
        self.taken = []

    def stepped(self, done, steps, latest):
        self.taken.append(done)


def test_the_artefacts_name_no_machine(unpacked):
    for file in filter(Path.is_file, unpacked.rglob("*")):
        content = file.read_bytes()
        assert not any(folder in content for folder in (b"/tmp/", b"/home/", b"/root/", b"/work/")), file


@pytest.mark.parametrize("name", jobs.STORES)
def test_a_store_opens_whole(name, take, expected):
    take(name)
    assert jobs.store_contents(name) == expected["stores"][name]
    assert {record.status for record in Store(name).status()} == {"done"}


def test_a_store_of_slides_resumes_and_takes_new_slides(take, unpacked, embedder):
    take("store")
    [lost] = Path("store").glob("*/case-3.h5")
    lost.unlink()
    kept = contents_of("store", "*.h5")
    report = embedder.embed(["manifest.csv", "new_slides"], "store", jobs.TILES)
    assert not report.failed
    assert len(list(report.store)) == 12
    assert kept.items() <= contents_of("store", "*.h5").items()
    assert_same_features(report.store["case-3"], Store(unpacked / "store")["case-3"], 0.99999)


def test_a_store_of_patches_resumes_without_embedding_again(take, embedder):
    take("patch-store")
    before = contents_of("patch-store", "*.h5")
    assert not embedder.embed("patches", "patch-store").failed
    assert contents_of("patch-store", "*.h5") == before


@pytest.mark.slow
def test_an_int8_store_resumes_with_the_same_features(take, unpacked):
    take("int8-store")
    for lost in Path("int8-store").glob("*/case-1.h5"):
        lost.unlink()
    report = jobs.embed_in_int8()
    assert not report.failed
    assert len(report.store.encoders) == 2
    for encoder in report.store.encoders:
        slide, released = report.store.slide("case-1", encoder), Store(unpacked / "int8-store").slide("case-1", encoder)
        same_arithmetic = slide.provenance["precision"] == released.provenance["precision"]  # AVX2 has 7-bit weights
        assert_same_features(slide, released, 0.9999 if same_arithmetic else 0.99)


@pytest.mark.parametrize("name", ["store", "patch-store"])
def test_an_index_answers_as_before_and_is_kept_by_an_update(name, take, expected):
    needs("faiss")
    take(name)
    assert not Archive(name).unindexed
    for hit, released in zip(jobs.searches(name), expected["searches"][name], strict=True):
        assert hit == pytest.approx(released, abs=1e-5)
    report = build_index(name)
    assert (report.added, report.removed, report.rebuilt) == (0, 0, None)


def test_a_finished_run_is_not_trained_again_and_its_snapshot_loads(take, expected):
    take("finished")
    before = contents_of("finished", "*.safetensors")
    steps = Steps()
    run = jobs.train_on_slides("finished", steps)
    assert not steps.taken
    assert contents_of("finished", "*.safetensors") == before
    assert jobs.encoder_output(run.encoder) == pytest.approx(expected["training"]["finished"]["output"], abs=1e-4)


def test_an_interrupted_run_on_slides_resumes_on_the_tiles_that_it_began_with(take, expected):
    take("interrupted/slides")
    tiles = contents_of("interrupted/slides", "*.npz")
    steps = Steps()
    assert_same_training(jobs.train_on_slides("interrupted/slides", steps), expected["training"]["interrupted/slides"])
    assert steps.taken[0] > 1
    assert len(tiles) == 3
    assert contents_of("interrupted/slides", "*.npz") == tiles  # no slide's tissue was searched for again


@pytest.mark.parametrize("method", jobs.METHODS)
def test_an_interrupted_run_of_each_method_resumes(method, take, expected, narrow_heads):
    take(f"interrupted/{method}")
    steps = Steps()
    assert_same_training(jobs.train_on_patches(method, steps), expected["training"][method])
    assert steps.taken == [4]


@pytest.mark.parametrize("task", jobs.FINE_TUNINGS)
def test_an_interrupted_fine_tuning_resumes(task, take, expected):
    take(f"interrupted/{task}")
    jobs.fine_tune_briefly(task)
    assert jobs.fine_tuning_result(f"interrupted/{task}") == pytest.approx(
        expected["fine-tuning"][task], **AFTER_TRAINING
    )


def test_a_finished_fine_tuning_is_only_scored_again(take, unpacked):
    take("models/segment")
    jobs.fine_tune("segment")
    assert jobs.fine_tuning_result("models/segment") == jobs.fine_tuning_result(unpacked / "models/segment")
    assert_same_rows(jobs.read_table("models/segment/test.csv"), jobs.read_table(unpacked / "models/segment/test.csv"))


@pytest.mark.parametrize("task", jobs.FINE_TUNINGS)
def test_a_fine_tuned_model_predicts_as_before_and_its_folder_resumes(task, take, unpacked):
    take(f"models/{task}", f"predictions/{task}")
    released = unpacked / "predictions" / task
    assert not jobs.predict_from_pixels(task, "fresh").failed
    assert_same_tables("fresh", released)
    assert not jobs.predict_from_pixels(task, f"predictions/{task}").failed
    if task == "classify":  # patches are listed by their whole path, so the moved ones may join the earlier rows
        rows = [row for row in jobs.read_table("predictions/classify/patches.csv") if Path(row["path"]).exists()]
        assert_same_rows(rows[-10:], jobs.read_table(released / "patches.csv"))
    else:
        assert_same_tables(f"predictions/{task}", released)


def test_a_linear_probe_predicts_as_before_into_its_own_folder(take, unpacked):
    take("models/linear", "predictions/linear")
    for table in Path("predictions/linear").rglob("*.csv"):
        table.unlink()
    assert not predict("models/linear", "new_slides", "predictions/linear").failed
    assert_same_tables("predictions/linear", unpacked / "predictions/linear")


@pytest.mark.parametrize("model", jobs.MIL_MODELS)
def test_a_mil_model_predicts_as_before(model, take, expected):
    take(f"models/{model}", "predictions/linear/store")
    assert_same_rows(jobs.mil_predictions(model), expected["mil"][model], tolerance=1e-5)


@pytest.mark.slow
def test_a_study_resumes_with_its_runs_and_its_held_out_patients(take, unpacked, expected):
    take("study")
    before = contents_of("study", "*.safetensors")
    assert jobs.study_scores().keys() == expected["study"].keys()
    assert before.items() <= contents_of("study", "*.safetensors").items()
    assert_same_rows(jobs.read_table("study/split.csv"), jobs.read_table(unpacked / "study/split.csv"))
