import numpy as np
import pytest
from bag_stores import cohort
from printing import assert_prints_whole, opened

from slidewise import probes
from slidewise.probes.mil import Mil, classify_slides
from slidewise.probes.report.markup import folding, page, table

GRADES = [f"Tubular adenoma with {grade}-grade intraepithelial neoplasia" for grade in ("low", "high")]


def test_a_wide_table_keeps_every_column_and_a_folded_one_is_printed(tmp_path):
    numbers = [[f"0.{row}{column:02d}1" for column in range(14)] for row in range(3)]
    rows = [[f"TCGA-A6-268{n}-01Z-00-DX1.0540a027-2a0c-46c7-9af0-7b8672631de7", *row] for n, row in enumerate(numbers)]
    wide = table(["Slide", *(f"Specificity{column}" for column in range(14))], rows)
    (path := tmp_path / "report.html").write_bytes(page("Report", folding("Wrong slides", wide)))

    printed = assert_prints_whole(path)
    assert all(number in printed for row in numbers for number in row)
    with opened(path) as shown:
        assert not shown.locator("table").is_visible()
        shown.get_by_text("Wrong slides").click()
        assert shown.locator("table").is_visible()


def test_a_report_of_the_probes_prints_whole(tmp_path):
    patients = np.arange(120) // 6
    features = np.random.default_rng(0).normal(size=(2, 120, 8)) + (patients % 2)[:, None]
    data = probes.from_arrays(
        {"one": features[0], "two": features[1]}, np.take(GRADES, patients % 2), patients=patients
    )
    done = probes.evaluate(data, tmp_path, [probes.Linear(fractions=(0.5,), draws=2), "retrieval"])
    assert "highgrade" in assert_prints_whole(done.report)


@pytest.mark.slow
def test_a_mil_report_prints_each_verdict_with_its_heatmap_and_lists_the_slides(tmp_path):
    store, labels = cohort(tmp_path, 18, classes=3)
    classify_slides(store, labels, tmp_path / "run", Mil(folds=2, epochs=2, lr=1e-3))
    report = tmp_path / "run/report.html"
    assert 'class="together"' in report.read_text()
    printed = assert_prints_whole(report)
    assert all(f"s{number:02d}a" in printed for number in range(18))
