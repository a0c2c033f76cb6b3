"""Values, times and events, as tables really hold them."""

import re

import numpy as np
import pytest

from slidewise.engine import SlidewiseError
from slidewise.probes.cohort.identity import Item
from slidewise.probes.cohort.join import read_cohort
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.cohort.targets import Target

NAN = float("nan")


def read(folder, header, rows, target, **options):
    lines = [f"slide_id\t{header}", *(f"s{number}\t{row}" for number, row in enumerate(rows))]
    (path := folder / "labels.tsv").write_text("\n".join(lines))
    return read_cohort([Item(f"s{n}") for n in range(len(rows))], path, TableOptions(**options), target=target).cohort


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.5", "-2", "+.25", "1e-3", "\u22124", "'7", "\uff18\uff0e\uff15"], [1.5, -2, 0.25, 0.001, -4, 7, 8.5]),
        (["1,5", "1,234", "1.234,5", "2.000"], [1.5, 1.234, 1234.5, 2000]),
        (["1,234.5", "1,355", "1.355", "1 355", "1'355"], [1234.5, 1355, 1.355, 1355, 1355]),
        (["12.345", "3.210", "4"], [12.345, 3.21, 4]),
        (["45%", "7,5 %"], [0.45, 0.075]),
        (["3", "NA", "", "[Not Available]", "#N/A", "-", "?", "unknown"], [3, *[NAN] * 7]),
    ],
)
def test_numbers_are_read_as_their_column_spells_them(tmp_path, cells, numbers):
    np.testing.assert_array_equal(read(tmp_path, "label", cells, Target("value")).values, numbers)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["754", "1,355"], "row 3: 'label' holds '1,355', which could be 1355 or 1.355"),
        (["754", "1.355"], "which could be 1355 or 1.355"),
        (["3", "<5"], "--map '<5=NUMBER'"),
        *((["3", cell], "not a plain number") for cell in ("12 months", "inf", "1_0", "2021-03-04", "3 4", "1,2,3")),
        (["3", "1e400"], "the limit is"),
    ],
)
def test_what_is_no_number_or_could_be_two_is_refused(tmp_path, cells, message):
    with pytest.raises(SlidewiseError, match=re.escape(message)):
        read(tmp_path, "label", cells, Target("value"))


def test_map_and_drop_apply_to_values(tmp_path):
    found = read(tmp_path, "ki67", ["<1", "999.0", "4"], Target("value"), label_column="Ki67", map="<1=0", drop="999")
    np.testing.assert_array_equal(found.values, [0, NAN, 4])


@pytest.mark.parametrize(
    "pair",
    ["1 0", "1.0 0.0", "TRUE FALSE", "Yes no", "Dead Alive", "1:DECEASED 0:LIVING", "event censored", "0:Dead 1:Alive"],
)
def test_events_in_their_usual_spellings(tmp_path, pair):
    seen, unseen = pair.split()
    found = read(tmp_path, "time\tevent", [f"5\t{seen}", f"0\t{unseen}", "7\tNA", f"\t{seen}"], Target("survival"))
    np.testing.assert_array_equal(found.values, [5, 0, NAN, NAN])
    assert found.events[:2].tolist() == [True, False] and found.is_labelled.tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("header", "codes", "message"),
    [
        ("status", "21", "holds '2', and an event must be"),
        ("censorship", "01", "could mean that the event was seen"),
        ("vital_status", "01", "could mean"),
        ("status", "12", "beside the code 2"),
    ],
)
def test_codes_that_may_mean_the_opposite_must_be_spelt_out(tmp_path, header, codes, message):
    table = tmp_path, f"time\t{header}", [f"5\t{code}" for code in codes], Target("survival", None, header)
    with pytest.raises(SlidewiseError, match=message):
        read(*table)
    with pytest.raises(SlidewiseError):
        read(*table, map={codes[0]: "event"})
    assert read(*table, map={codes[0]: "event", codes[1]: "censored"}).events.tolist() == [True, False]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (Target("survival"), "row 2: the time '-3' is negative"),
        (Target("survival", "days"), "No table has a column days, which --time-column names"),
        (Target("survival", "event"), "both name 'event'"),
    ],
)
def test_times_that_cannot_be_right(tmp_path, target, message):
    with pytest.raises(SlidewiseError, match=message):
        read(tmp_path, "time\tevent", ["-3\t1"], target)


@pytest.mark.parametrize(
    ("file", "target", "label_column", "patients", "values", "events"),
    [
        ("outcome", Target("survival", "OS.time", "OS"), None, ["OR-A5J1", "OR-A5J2"], [1355, 1677], [True, True]),
        ("liu", Target("survival", "Days to last known alive", "Vital status"), None, ["2H-A9GF"], [784], [True]),
        ("liu", Target("value"), "ABSOLUTE Purity", ["2H-A9GF", "2H-A9GH"], [0.68, NAN], None),
    ],
)
def test_tcgas_published_tables_are_read_as_they_come(real_data, file, target, label_column, patients, values, events):
    items = [Item(f"TCGA-{patient}-01Z-00-DX1") for patient in patients]
    options = TableOptions(label_column=label_column)
    found = read_cohort(items, real_data / f"tables/{file}.xlsx", options, target=target).cohort
    np.testing.assert_array_equal(found.values, values)
    assert events == (None if found.events is None else found.events.tolist())
