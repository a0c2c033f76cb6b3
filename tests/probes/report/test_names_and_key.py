import io
import os
import re

import numpy as np
import pytest
from PIL import Image

from slidewise.probes.report import figures, key
from slidewise.probes.report.names import MAX_CHARACTERS, distinct
from slidewise.probes.report.overlays import Overlay

GRADES = [f"Tubular adenoma with {grade}-grade intraepithelial neoplasia" for grade in ("low", "high")]


def test_two_grades_of_adenoma_are_told_apart_in_a_figure():
    svg = figures.render(figures.confusion_matrix, np.eye(2, dtype=int), GRADES, "encoder")["svg"].decode()
    assert [len(re.findall(f"{grade}-", svg)) for grade in ("low", "high")] == [2, 2]  # on both axes


@pytest.mark.parametrize("length", [10, 60, 100, 1000])
def test_names_that_differ_in_any_one_place_get_labels_that_differ(length):
    places = np.random.default_rng(length).choice(length, 8, replace=False)
    names = ["a" * place + "b" + "a" * (length - place - 1) for place in places]
    labels = distinct(names)
    assert len(set(labels)) == len(names)
    assert max(map(len, labels)) < MAX_CHARACTERS + 10


def test_the_key_puts_no_space_into_a_long_name():
    assert key.readable_labels(GRADES) == GRADES
    assert key.readable_labels(["Serrated lesion or adenoma, high-grade"]) == ["Serrated lesion or adenoma, high-grade"]


@pytest.mark.parametrize("side_px", [400, 1600])
def test_the_key_shows_each_of_nineteen_classes_as_it_is_painted(side_px):
    overlay = Overlay(Image.new("RGB", (19, 1), (160, 160, 160)), (1900, 100), side_px)
    corners = np.column_stack([100 * np.arange(19), np.zeros(19, int)])
    overlay.class_map(corners, (100, 100), np.eye(19), [f"class {number}" for number in range(19)])
    pixels = np.asarray(Image.open(io.BytesIO(overlay.jpeg()))).astype(int)
    width, height = overlay.size
    painted = pixels[height // 2, ((np.arange(19) + 0.5) * width / 19).astype(int)]
    assert min(np.ptp(painted, axis=1)) > 30  # none is grey
    for colour in painted:
        assert (np.abs(pixels[height:] - colour).max(-1) < 12).sum() > 50


def test_chinese_names_are_written_in_a_font_that_has_them():
    names = ["腺癌", "正常", "stroma"]
    if not os.environ.get("CI") and not key.font_for(names[0]):
        pytest.skip("needs a Chinese font, such as fonts-wqy-microhei")
    assert key.readable_labels(names) == names
    first, second = (np.asarray(key.draw_key({name: (0, 0, 255)}, 400)) for name in names[:2])
    assert (first != second).any()  # two empty boxes would look like any other two


def test_a_name_that_no_font_can_write_gives_way_to_its_number():
    assert key.readable_labels(["stroma", "\U00013000\U00011000腺"]) == ["stroma", "class 2 (no font for its name)"]


def test_an_overlay_without_tissue_is_the_same_as_one_on_a_white_picture():
    rng = np.random.default_rng(0)
    corners, ranks = rng.integers(0, 450, (60, 2)), rng.random(60)
    overlays = [Overlay(picture, (500, 470)) for picture in (None, Image.new("RGB", (500, 470), "white"))]
    for overlay in overlays:
        overlay.heatmap(corners, (32, 32), ranks)
    assert overlays[0].jpeg() == overlays[1].jpeg()
