"""What fine-tuning reads: masks, boxes, splits and pixels at a scale."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from slide_files import write_tiff

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.inputs.splits import split_of
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.tissue.scale import Scale
from slidewise.probes.dense.coco import read_coco
from slidewise.probes.dense.crops import flip_and_rotate, flip_and_rotate_boxes
from slidewise.probes.dense.examples import find_examples
from slidewise.probes.dense.masks import boxes_in, read_mask
from slidewise.probes.dense.scaled import ScaledImage
from slidewise.probes.dense.settings import Classify, Detect, Segment
from slidewise.probes.dense.splitting import divide

LABELS = np.zeros((64, 80), np.uint8)
LABELS[8:24, 8:32], LABELS[24:40, 16:32], LABELS[48:56, 56:72] = 1, 2, 3
TRUTH = LABELS > 0
WHITE = TRUTH * np.uint8(255)
COLOURS = np.array([(0, 0, 0), (200, 0, 0), (0, 0, 90), (0, 255, 0)], np.uint8)
CORNERS = [[10, 20, 60, 70], [300, 200, 350, 250], [370, -10, 420, 40]]


def palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def layer(colour):
    return np.where(TRUTH[..., None], np.array([*colour, 128], np.uint8), np.array([255, 255, 255, 0], np.uint8))


def saved(path, picture):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path)
    return path


MASKS = {
    "ones.png": TRUTH.astype(np.uint8),
    "white.png": WHITE,
    "bits.png": TRUTH,
    "instances.png": LABELS,
    "spread.png": LABELS * np.uint8(85),
    "deep.png": LABELS * np.uint16(256),
    "wide.tif": LABELS * np.int32(70_000),
    "float.tif": TRUTH.astype(np.float32),
    "chances.tif": np.where(TRUTH, 0.9, 0.1).astype(np.float32),
    "colours.png": COLOURS[LABELS],
    "grey-rgb.png": np.dstack([LABELS] * 3),
    "palette.png": palette(LABELS, COLOURS),
    "white-first.png": palette(LABELS, [(255, 255, 255), *COLOURS[1:]]),
    "reduced.png": palette((~TRUTH).astype(np.uint8), [(255, 255, 255), (0, 0, 0)]),
    "layer.png": layer((255, 0, 0)),
    "black-layer.png": layer((0, 0, 0)),
    "lossy.jpg": WHITE,
    "lossy-red.jpg": COLOURS[TRUTH.astype(int)],
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_as_people_save_them(tmp_path, name):
    assert np.array_equal(read_mask(saved(tmp_path / name, MASKS[name]), (80, 64)) > 0, TRUTH)


def test_a_mask_that_has_been_through_jpeg_has_no_specks(tmp_path):
    shifted = np.roll(WHITE, (3, 3), (0, 1))  # off JPEG's blocks
    noisy = np.asarray(Image.open(saved(tmp_path / "a.jpg", shifted)))
    assert (noisy > 0).sum() > 1.2 * TRUTH.sum()
    assert np.array_equal(read_mask(saved(tmp_path / "a.png", noisy), (80, 64)) > 0, shifted > 0)


@pytest.mark.parametrize(
    ("picture", "foreground", "expected"),
    [
        (LABELS, ["2", "3"], LABELS >= 2),
        (255 - WHITE, ["0"], TRUTH),
        (COLOURS[LABELS], ["#C80000"], LABELS == 1),
        (palette(LABELS, COLOURS), ["3"], LABELS == 3),
        (palette(LABELS, COLOURS), ["#00005a"], LABELS == 2),
    ],
)
def test_the_foreground_can_be_chosen(tmp_path, picture, foreground, expected):
    assert np.array_equal(read_mask(saved(tmp_path / "a.png", picture), (80, 64), foreground) > 0, expected)


@pytest.mark.parametrize(
    ("name", "picture", "message"),
    [
        ("a.png", LABELS + 1, "values are 1, 2, 3, 4.*--foreground"),
        ("a.png", 255 - COLOURS[LABELS], "#ffffff.*--foreground"),
        ("a.jpg", TRUTH.astype(np.uint8), "JPEG does not keep"),
        ("a.png", WHITE[:32], "80 x 32 px, and its image 80 x 64"),
    ],
)
def test_doubtful_masks_are_refused(tmp_path, name, picture, message):
    with pytest.raises(SlidewiseError, match=message):
        read_mask(saved(tmp_path / name, picture), (80, 64))


def test_labels_part_objects_that_touch():
    assert boxes_in(LABELS).tolist() == [[8, 8, 32, 24], [16, 24, 32, 40], [56, 48, 72, 56]]
    assert boxes_in(WHITE).tolist() == [[8, 8, 32, 40], [56, 48, 72, 56]]
    assert boxes_in(WHITE * 0).shape == (0, 4)


@pytest.mark.parametrize("way", range(8))
def test_boxes_turn_with_their_pixels(way):
    square = LABELS[:, 8:72]
    assert np.array_equal(flip_and_rotate_boxes(boxes_in(square), 64, way), boxes_in(flip_and_rotate(square, way)))


def coco(path, boxes, names=("a.png",), categories=None):
    kinds = [{"id": 1, "name": "mitotic figure"}, {"id": 2, "name": "not mitotic figure"}]
    images = [{"id": n, "file_name": name, "width": 400, "height": 300} for n, name in enumerate(names)]
    marks = [{"image_id": 0, "category_id": (categories or [1] * 9)[n], "bbox": box} for n, box in enumerate(boxes)]
    path.write_text(json.dumps({"images": images, "categories": kinds, "annotations": marks}))
    return path


def test_corner_pairs_are_told_from_widths(tmp_path):
    widths = [[x, y, right - x, bottom - y] for x, y, right, bottom in CORNERS]
    for boxes, form in ((CORNERS, "corners"), (widths, "coco")):
        (image,), found = read_coco(coco(tmp_path / "a.json", boxes))
        assert (image.boxes.tolist(), found) == (CORNERS, form)

    either = coco(tmp_path / "a.json", CORNERS[:1])
    with pytest.raises(SlidewiseError, match="--boxes corners or --boxes coco"):
        read_coco(either)
    assert read_coco(either, "coco")[0][0].boxes.tolist() == [[10, 20, 70, 90]]
    with pytest.raises(SlidewiseError, match="2 of the 3 boxes"):
        read_coco(coco(tmp_path / "a.json", CORNERS), "coco")


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0.1, 0.2, 0.3, 0.4]], "in pixels"),
        ([[1, 2, 3]], "four numbers"),
        ([*CORNERS, [900, 900, 950, 950]], "off their image"),
        ([*CORNERS, [5, 5, float("nan"), 9]], "off their image"),
    ],
)
def test_impossible_boxes_are_refused(tmp_path, boxes, message):
    with pytest.raises(SlidewiseError, match=message):
        read_coco(coco(tmp_path / "a.json", boxes))


def test_midogs_own_file(real_data):
    images, form = read_coco(real_data / "annotations/midog_excerpt.json")
    boxes = np.vstack([image.boxes for image in images])
    assert form == "corners"
    assert np.array_equal(boxes[:, 2:] - boxes[:, :2], np.full((45, 2), 50))


def test_look_alikes_are_background_and_unlabelled_images_are_left_out(tmp_path):
    for name in "ab":
        saved(tmp_path / f"images/{name}.png", np.zeros((300, 400, 3), np.uint8))
    (tmp_path / "databases").mkdir()
    file = coco(tmp_path / "databases/all.json", CORNERS, ("a.png", "b.png", "c.png"), categories=[1, 2, 1])
    for data in (tmp_path, file):
        found = find_examples(data, tmp_path / "out", Detect())
        assert found.classes == ("mitotic figure",)
        assert [(each.id, each.boxes.classes.tolist()) for each in found.examples] == [("images/a", [0, -1, 0])]
        assert "c.png" in found.warnings[0]
        assert "--keep-empty" in found.warnings[1]
    assert len(find_examples(tmp_path, tmp_path / "out", Detect(keep_empty=True)).examples) == 2


def test_parts_in_names():
    names = {"train_1": "train", "testA_14": "test", "Validation/x": "val", "val2017/1": "val", "train/test_1": "train"}
    names |= dict.fromkeys(("testis_1", "valve/1", "latest", "TESTIS-3", "trainee/1"))
    assert {name: split_of(name) for name in names} == names


def divided(root, names, **settings):
    for number, name in enumerate(names):
        if not (root / f"images/{name}.png").exists():
            saved(root / f"images/{name}.png", np.full((8, 8, 3), number, np.uint8))
            saved(root / f"masks/{name}_mask.png", WHITE[:8, :8])
    found = find_examples(root, root / "out", Segment(**settings))
    divide(found, Segment(**settings))
    return {example.id: example.split for example in found.examples}, found.warnings


@pytest.mark.parametrize("form", ["s{}_crop{}", "s{} [x={},y=0,w=8,h=8]", "TCGA-AB-000{}-01Z-DX{}", "s{}_x{}_y0"])
def test_crops_of_one_image_stay_together(tmp_path, form):
    tested = set()
    for seed in range(4):
        parts, _ = divided(tmp_path, [form.format(n, crop) for n in range(6) for crop in range(3)], seed=seed)
        sides = [{parts[form.format(n, crop)] for crop in range(3)} for n in range(6)]
        assert all(len(side) == 1 for side in sides)
        assert set(parts.values()) == {"train", "val", "test"}
        tested.add(sides.index({"test"}))
    assert len(tested) > 1


def test_a_supplied_split_is_kept_and_checked(tmp_path):
    names = ["train_1", "train_2", "train_3", "val_1", "testA_1"]
    assert list(divided(tmp_path, names)[0].values()) == ["test", "train", "train", "train", "val"]
    assert divided(tmp_path, names, test="*_3.png")[0]["train_3"] == "test"
    with pytest.raises(SlidewiseError, match="matches no image"):
        divided(tmp_path, names, test="x*")
    with pytest.raises(SlidewiseError, match=r"leaks\. On more than one side of it: 1\."):
        divided(tmp_path, names, group=r"_(\d)")

    (table := tmp_path / "patients.csv").write_text("Image;Patient ID\ntrain_2.png;007\ntestA_1.png;007\nval_1;7\n")
    with pytest.raises(SlidewiseError, match=r"side of it: 007\."):
        divided(tmp_path, names, labels=table)
    table.write_text("image,patient_id\nother,1\n")
    with pytest.raises(SlidewiseError, match=r"matches the data\. It names 'other', and the data holds"):
        divided(tmp_path, names, labels=table)
    table.write_text("image,split\ntrain_1,test\ntrain_2,val\nval_1,train\n")
    parts, warnings = divided(tmp_path, names, labels=table)
    assert parts == {"train_1": "test", "train_2": "val", "val_1": "train"}
    assert "2 images are in none of train, val and test" in warnings[0]

    shutil.copy(tmp_path / "images/testA_1.png", tmp_path / "images/train_1.png")
    parts, warnings = divided(tmp_path, names)
    assert "train_1" not in parts
    assert "copies" in warnings[0]


@pytest.mark.parametrize("option", ["labels", "split_file"])
def test_a_table_in_the_home_of_nobody_is_refused(tmp_path, option):
    with pytest.raises(SlidewiseError, match="neither a user's home folder"):
        divided(tmp_path, ["a", "b", "c"], **{option: "~no-such-user/table.csv"})


def test_the_categories_of_boxes_are_merged_and_dropped(tmp_path):
    saved(tmp_path / "a.png", np.zeros((300, 400, 3), np.uint8))
    coco(tmp_path / "boxes.json", CORNERS, categories=[1, 2, 2])
    merged = find_examples(tmp_path, tmp_path / "out", Detect(map={"not mitotic figure": "mitotic figure"}))
    assert merged.examples[0].boxes.classes.tolist() == [0, 0, 0]
    other = find_examples(tmp_path, tmp_path / "out", Detect(map="not mitotic figure=mimic", drop="mitotic figure"))
    assert (other.classes, other.examples[0].boxes.classes.tolist()) == (("mimic",), [-1, 0, 0])


def test_too_few_images(tmp_path):
    with pytest.raises(SlidewiseError, match="Too few images to hold some out as val"):
        divided(tmp_path, ["a", "b"])


def test_drawn_parts_hold_every_class(tmp_path):
    for number in range(40):
        saved(tmp_path / f"{'rare' if number < 6 else 'common'}/{number}.png", np.full((8, 8, 3), number, np.uint8))
    divide(found := find_examples(tmp_path, tmp_path / "out", Classify()), Classify())
    assert all({each.label for each in found.subset(part)} == {"rare", "common"} for part in ("train", "val", "test"))


@pytest.mark.parametrize(("mpp", "level"), [(0.5, 0), (0.45, 0), (0.83, 0), (1.0, 1), (3.1, 1)])
def test_any_part_of_a_canvas_is_that_part_of_the_resized_level(tmp_path, monkeypatch, mpp, level):
    monkeypatch.setattr("slidewise.engine.slides.regions.MAX_READ_PX", 100**2)
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (500, 620, 3), np.uint8)
    write_tiff(tmp_path / "a.tif", pixels, 0.5, (1, 2))
    with open_slide(tmp_path / "a.tif") as slide:
        canvas = ScaledImage(slide, Scale((0.5, 0.5), "file"), mpp)
        size = (round(620 * 0.5 / mpp), round(500 * 0.5 / mpp))
        whole = np.asarray(Image.fromarray(pixels).reduce(2**level).resize(size, Image.Resampling.BILINEAR))
        assert (canvas.width, canvas.height) == size
        for x, y in [(0, 0), *rng.integers(0, size, (6, 2)).tolist()]:
            assert np.abs(canvas.read(x, y, 300, 200).astype(int) - whole[y : y + 200, x : x + 300]).max() <= 1
