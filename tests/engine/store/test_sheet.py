"""The contact sheet, as a browser shows it."""

import io
import re
from base64 import b64decode
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from printing import assert_prints_whole, opened
from stores import put, slide

from slidewise.engine import Notice, SlidewiseError
from slidewise.engine.store import sheet
from slidewise.engine.store.sheet import write_sheet

ODD = "z <img src=x onerror=alert(1)> \"#&é%41'"


@pytest.fixture(scope="module")
def store(tmp_path_factory, embedder):
    root = tmp_path_factory.mktemp("sheet")
    slide(root / "in/a.svs")
    slide(root / f"in/{ODD}.svs", "glass")
    put(root / "in/zero.svs", b"")
    return embedder.embed(root / "in", root / "store").store


def test_one_file_holds_its_pictures_counts_the_doubtful_and_puts_trouble_first(store, tmp_path):
    records = store.status()
    done = next(record for record in records if record.id == "a")
    blurred = replace(done, id="blurred", doubts=[Notice("out-of-focus", "out of focus")])
    [path] = write_sheet(store, [*records, blurred], tmp_path / "elsewhere/tissue.html")

    with opened(path) as page:  # from its text alone, with no folder around it
        assert page.locator("figure b").all_text_contents() == ["zero", ODD, "blurred", "a"]
        assert "Slides to look at: 3 of 4. 1 failed, 1 empty, 1 doubtful, 1 done" in page.inner_text("body")
        pictures = page.locator("img")
        assert pictures.evaluate_all("images => images.map(image => image.naturalWidth > 0)") == [True, True]
        small = pictures.last.bounding_box()["height"]
        pictures.last.click()
        assert pictures.last.bounding_box()["height"] > 2 * small
    assert "outoffocus" in assert_prints_whole(path)


def test_the_outline_of_the_kept_tiles_stands_out_on_a_small_card_of_real_tissue(real_data, embedder, tmp_path):
    store = embedder.embed(real_data / "slides/CMU-1-Small-Region.svs", tmp_path / "store").store
    [path] = write_sheet(store, store.status(), tmp_path / "tissue.html")
    picture = Image.open(io.BytesIO(b64decode(re.search(r'base64,([^"]+)', path.read_text())[1])))
    picture.thumbnail((300, 240))
    red, green, blue = np.asarray(picture).astype(int).transpose(2, 0, 1)
    assert (green - np.maximum(red, blue) > 50).sum() > 2 * picture.height  # H&E has no green


def test_many_slides_get_pages_and_a_shorter_sheet_removes_only_its_own(store, tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "SLIDES_PER_PAGE", 1)
    pages = write_sheet(store, store.status(), tmp_path / "tissue.html")
    assert [page.name for page in pages] == ["tissue.html", "tissue-2.html", "tissue-3.html"]
    assert [page.read_text().count("<figure>") for page in pages] == [1, 1, 1]
    assert 'href="./tissue-3.html"' in pages[0].read_text()

    [separate] = write_sheet(store, store.status()[:1], tmp_path / "tissue-4.html")
    write_sheet(store, store.status()[:1], tmp_path / "tissue.html")
    assert set(tmp_path.iterdir()) == {pages[0], separate}


def test_no_file_of_the_users_is_replaced(store, tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "SLIDES_PER_PAGE", 2)
    mine = put(tmp_path / "tissue-2.html", "mine")
    for out in (mine, tmp_path / "tissue.html", tmp_path):
        with pytest.raises(SlidewiseError, match="not a contact sheet"):
            write_sheet(store, store.status(), out)
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"
