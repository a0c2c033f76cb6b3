"""The reader of feature rows, against h5py."""

import json

import h5py
import numpy as np
import pytest

from slidewise.engine import SlidewiseError
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.rows import StackedRows


def feature_file(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=values, **options)
        file.attrs.update(format_version=1, provenance=json.dumps({"tiles": len(values)}))
    return SlideFeatures(path, path.stem)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_any_choice_of_rows_is_what_numpy_gives(tmp_path, dtype, options):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(count, 7)).astype(dtype) for count in (40, 1, 13)]
    files = [feature_file(tmp_path / f"{n}.h5", values, **options).rows for n, values in enumerate(arrays)]
    chosen = [rng.permutation(len(values))[:30] for values in arrays]
    whole = np.concatenate([values[rows] for values, rows in zip(arrays, chosen, strict=True)])
    for rows in (slice(None), slice(5, 5), slice(3, 99), *(rng.integers(0, 40, n) for n in (0, 1, 9, 200))):
        assert files[0][rows].dtype == np.float32
        assert np.array_equal(files[0][rows], arrays[0][rows])
        assert np.array_equal(StackedRows(files, chosen)[rows], whole[rows])
    assert np.array_equal(files[2].mapped(), arrays[2])


def test_a_replaced_file_is_refused_by_every_way_of_reading(tmp_path):
    slide = feature_file(tmp_path / "a.h5", np.zeros((4, 3), np.float32))
    rows = slide.rows
    feature_file(tmp_path / "b.h5", np.ones((4, 3), np.float32)).path.replace(slide.path)
    for read in (lambda: rows[:2], rows.mapped, lambda: slide.features, lambda: slide.coords):
        with pytest.raises(SlidewiseError, match="was replaced or changed"):
            read()
