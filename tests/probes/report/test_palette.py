"""The class colours, measured in CIELAB by LittleCMS. About 2 is the least difference that can be seen."""

import numpy as np
import pytest
from PIL import Image, ImageCms
from scipy.spatial.distance import pdist

from slidewise.probes.report.palette import class_colours, palette

TISSUES = {"dark H&E": (90, 40, 120), "eosin": (230, 150, 190), "glass": (240, 235, 240), "grey": (128, 128, 128)}


def lab(colours):
    image = Image.fromarray(np.rint(colours).astype(np.uint8)[None])
    converted = ImageCms.profileToProfile(
        image, ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), outputMode="LAB"
    )
    values = np.asarray(converted)[0]
    return np.column_stack([values[:, 0] / 2.55, values[:, 1:].astype(np.int8)])


@pytest.mark.parametrize("tissue", TISSUES)
def test_classes_stay_apart_over_tissue(tissue):
    painted = lab(0.65 * class_colours(20) + 0.35 * np.array(TISSUES[tissue]))
    assert pdist(painted[:6]).min() > 25
    assert pdist(painted).min() > 12


def test_no_class_is_grey_and_none_changes_colour_when_others_are_added():
    colours = class_colours(200)
    assert np.hypot(*lab(colours)[:, 1:].T).min() > 20
    assert len(np.unique(colours, axis=0)) == 200
    for count in (0, 1, 9, 21):
        assert (class_colours(count) == colours[:count]).all()
    assert np.allclose(palette(3), np.column_stack([colours[:3] / 255, np.ones(3)]))
