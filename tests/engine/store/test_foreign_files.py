"""`embed` never replaces a file of the user's that lies where the store would put its own."""

import io

import h5py
import pytest
from PIL import Image
from stores import h5_path, put, slide, snapshot, states

from slidewise.engine import SlidewiseError


def photograph():
    Image.new("RGB", (8, 8)).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


@pytest.mark.parametrize("is_a_store", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [("overlays/a.jpg", photograph()), ("records/a.json", '{"id": "a", "age": 61}'), ("ENCODER/a.h5", "TRIDENT's")],
    ids=["overlay", "record", "features"],
)
def test_a_users_file_is_refused_before_anything_is_written(tmp_path, embedder, name, content, is_a_store):
    out = tmp_path / "out"
    if is_a_store:
        embedder.embed(slide(tmp_path / "b.svs", 1), out)
    [encoder] = embedder.identities()
    put(out / name.replace("ENCODER", encoder), content)
    before = snapshot(out, "*"), sorted(out.rglob("*"))
    with pytest.raises(SlidewiseError, match=f"would replace files .*{name.partition('/')[2]}"):
        embedder.embed(slide(tmp_path / "a.svs"), out, overwrite=True)
    assert (snapshot(out, "*"), sorted(out.rglob("*"))) == before


def test_another_tools_features_are_not_taken_for_damaged_ones(tmp_path, embedder):
    embedder.embed(path := slide(tmp_path / "a.svs"), out := tmp_path / "out")
    with h5py.File(h5_path(out, "a"), "w") as file:
        file["features"] = [[1.0]]
    with pytest.raises(SlidewiseError, match="would replace files"):
        embedder.embed(path, out, overwrite=True)


def test_other_files_may_stay_and_our_own_leftovers_are_replaced(tmp_path, embedder):
    out = tmp_path / "out"
    mine = put(out / "overlays/holiday.jpg", photograph())
    embedder.embed(path := slide(tmp_path / "a.svs"), out)
    record = out / "records/a.json"
    for left in (b"", record.read_bytes()[:12], bytes(100), None):
        h5_path(out, "a").unlink()
        record.unlink() if left is None else put(record, left)
        embedder.embed(path, out)
        assert states(out) == {"a": "done"}
    assert mine.read_bytes() == photograph()
