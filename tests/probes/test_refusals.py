"""Mistakes that involve several commands, or several classes of settings."""

import pytest
from bag_stores import cohort
from conftest import QUICK_ENCODER
from stores import put, snapshot

from slidewise.engine import SlidewiseError, Training
from slidewise.probes import Linear, Svm, run_study
from slidewise.probes.dense.settings import Segment
from slidewise.probes.mil import Mil, classify_slides
from slidewise.probes.predict import Reading
from slidewise.probes.search import Indexing


def test_a_study_refuses_the_folder_of_a_finished_mil_run(tmp_path):
    store, labels = cohort(tmp_path)
    run = tmp_path / "run"
    classify_slides(store, labels, run, Mil(model="mean", folds=2, epochs=1), examples=0)
    assert (run / "models/enc.safetensors").exists()
    study = put(tmp_path / "study.toml", f'baselines = ["{QUICK_ENCODER}"]\n[data]\nsample = true\n')
    for written_by in ("today", "0.2.0"):
        if written_by == "0.2.0":
            (run / ".slidewise-run.json").unlink()
        before = snapshot(run, "*")
        with pytest.raises(SlidewiseError, match="holds the results of `mil`"):
            run_study(study, run)
        assert snapshot(run, "*") == before


@pytest.mark.parametrize(
    ("settings", "name", "value"),
    [
        (Linear, "draws", 2.5),
        (Svm, "folds", "5"),
        (Mil, "epochs", 1.5),
        (Segment, "steps", True),
        (Reading, "slide_mpp", "0.25"),
        (Indexing, "recall", "high"),
        (lambda **given: Training("simclr", **given), "batch", 16.5),
    ],
)
def test_a_setting_of_the_wrong_type_is_refused_by_name(settings, name, value):
    with pytest.raises(SlidewiseError, match=f"{name.replace('_', '.')} must be"):
        settings(**{name: value})
