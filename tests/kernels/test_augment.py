import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import DEVICES, needs
from scipy import stats
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as tv

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.training.data.augmenters import (
    Augmenter,
    DaliAugmenter,
    TritonAugmenter,
    choose_augmenter,
    faster_augmenter,
    view_mismatch,
)
from slidewise.engine.training.data.draws import NUMBERS, STAINS, Purpose, draw, stain_maps, uniform
from slidewise.engine.training.data.recipes import View, plain, recipe
from slidewise.kernels.augment import table as at
from slidewise.kernels.augment.plain import augment
from slidewise.kernels.filters import InputFormat

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
AFFINE = InputFormat(0, "bilinear", MEAN, STD).affine
EVERYTHING = replace(recipe("simclr", 40)[0], turns=True, stain=0.1, hsv=(0.1, 0.3), solarise_p=0.3)
ADJUST = {
    at.BRIGHTNESS: tv.adjust_brightness,
    at.CONTRAST: tv.adjust_contrast,
    at.SATURATION: tv.adjust_saturation,
    at.HUE: tv.adjust_hue,
}


def grey_levels(views):
    return (views.cpu().float() * torch.tensor(STD)[:, None, None] + torch.tensor(MEAN)[:, None, None]) * 255


def case(view, count, seed=0, sides=(9, 130)):
    """Noise, on which any misplaced pixel shows, with bands of black, white and grey, which have no hue."""
    rng = np.random.default_rng(seed)
    shapes = rng.integers(*sides, (count, 2))
    tiles = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
    for tile, level in zip(tiles, rng.choice([0, 90, 255], count), strict=True):
        tile[len(tile) // 3 : len(tile) // 2] = level
    return tiles, draw(view, shapes, rng.random((count, NUMBERS)))


def torchvision_view(tile, row, size):
    """In float64 and grey levels, one of torchvision's steps after another."""
    left, top, width, height = row[:4].astype(int).tolist()
    image = torch.from_numpy(tile).permute(2, 0, 1).double() / 255
    image = tv.resized_crop(image, top, left, height, width, [size, size], antialias=True)
    image = image.mT if row[at.TRANSPOSE] else image
    image = tv.hflip(image) if row[at.FLIP_X] else image
    image = tv.vflip(image) if row[at.FLIP_Y] else image
    if row[at.STAINED]:
        affine = torch.from_numpy(row[at.STAIN : at.JITTER]).double().view(3, 4)
        density = torch.einsum("ij,jhw->ihw", affine[:, :3], ((255 * image + 1) / 256).log2()) + affine[:, 3:, None]
        image = ((256 * density.exp2() - 1) / 255).clamp(0, 1)
    for step, amount in row[at.JITTER : at.HSV_HUE].reshape(-1, 2).tolist():
        image = ADJUST[step](image, amount) if step else image
    if row[at.HSV_HUE] or row[at.HSV_GAIN]:
        from matplotlib.colors import hsv_to_rgb, rgb_to_hsv

        hue, saturation, value = rgb_to_hsv(image.clamp(0, 1).permute(1, 2, 0).numpy()).transpose(2, 0, 1)
        hsv = (hue + row[at.HSV_HUE]) % 1, (saturation * (1 + row[at.HSV_GAIN])).clip(0, 1), value
        image = torch.from_numpy(hsv_to_rgb(np.stack(hsv, axis=2))).permute(2, 0, 1)
    image = tv.rgb_to_grayscale(image, 3) if row[at.GREY] else image
    if sigma := float(row[at.SIGMA]):
        image = tv.gaussian_blur(image, 2 * int(np.ceil(3 * sigma)) + 1, sigma)
    return 255 * (tv.solarize(image, 128 / 255) if row[at.SOLARISE] else image)


def errors(views, expected, table):
    """In grey levels. Solarising takes 128 to 127, so the least rounding there is a whole level."""
    differences = (grey_levels(views) - expected).abs()
    solarised = torch.from_numpy(table[:, at.SOLARISE] > 0)[:, None, None, None]
    return differences.masked_fill(solarised & ((expected - 127.5).abs() < 0.6) & (differences < 1.1), 0)


@pytest.mark.parametrize(
    "view",
    [plain(33), *recipe("byol", 24), recipe("srcl", 8)[0], EVERYTHING, replace(EVERYTHING, size=224)],
    ids=["plain", "Y1", "Y2", "H", "everything", "everything-224"],
)
def test_the_numba_kernels_are_within_a_twentieth_of_a_grey_level_of_torchvision(view):
    tiles, table = case(view, 4 if view.size == 224 else 60, view.size, (200, 600) if view.size == 224 else (1, 130))
    views = augment(tiles, table, view.size, AFFINE)
    assert views.is_contiguous(memory_format=torch.channels_last)
    expected = torch.stack([torchvision_view(tile, row, view.size) for tile, row in zip(tiles, table, strict=True)])
    assert errors(views, expected, table).max() < 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_views_are_the_rounded_full_ones(dtype):
    tiles, table = case(EVERYTHING, 5)
    assert torch.equal(augment(tiles, table, 40, AFFINE, dtype), augment(tiles, table, 40, AFFINE).to(dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_the_triton_kernels_are_within_a_twentieth_of_a_grey_level_of_numbas(device):
    needs("triton")
    tiles, table = case(EVERYTHING, 7 if device == "cpu" else 300, seed=3, sides=(9, 70))
    table[[1, 2], [at.GREY, at.SOLARISE]] = 1
    assert table.any(0).all()
    triton = TritonAugmenter(AFFINE, torch.float32, torch.device(device), len(tiles))
    mixed = [torch.from_numpy(tiles[0]).to(device), *tiles[1:]]
    views = triton.make(triton.load(mixed), table, EVERYTHING)
    assert views.is_contiguous(memory_format=torch.channels_last)
    assert errors(views, grey_levels(augment(tiles, table, 40, AFFINE)), table).max() < 0.05


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from slidewise.kernels.augment import fused as k

for kernel in (k.crop_kernel, k.colour_kernel, k.across_kernel, k.finish_kernel):
    special = {"pixels": "*u8", "layout": "*i64", "SIZE": "constexpr", "BLOCK": "constexpr"}
    special |= {"out": "*bf16"} if kernel is k.finish_kernel else {}
    types = {name: special.get(name, "*fp32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, types, {"SIZE": 224, "BLOCK": k.BLOCK})
    print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"][1:4].decode())
"""


def test_the_triton_kernels_compile_for_sm_90(tmp_path):
    needs("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], capture_output=True, text=True, env=environment)
    assert done.stdout.split() == ["ELF"] * 4, done.stderr


@pytest.mark.parametrize("device", DEVICES)
def test_dali_matches_numba_but_for_the_border_of_a_reduced_crop(device):
    needs("nvidia.dali")
    dali = DaliAugmenter(AFFINE, torch.float32, torch.device(device), 40)
    for count, sides, inner in [(40, (9, 41), slice(None)), (25, (41, 130), slice(8, -8))]:
        tiles, table = case(EVERYTHING, count, sides=sides)
        views = dali.make(dali.load(tiles), table, EVERYTHING)
        assert views.is_contiguous(memory_format=torch.channels_last)
        off = errors(views, grey_levels(augment(tiles, table, 40, AFFINE)), table)
        assert off[..., inner, inner].max() < (0.05 if device == "cpu" else 1)
        assert off.mean() < 0.25


@pytest.mark.gpu
def test_dali_passes_its_trial_on_a_gpu():
    needs("nvidia.dali")
    views = [view for name in "AYH" for view in recipe(name, 224)]
    augmenter, notes = choose_augmenter("auto", views, MEAN, STD, torch.bfloat16, torch.device("cuda:0"), 8)
    assert augmenter.name in ("dali", "triton") and not notes


def test_dalis_graph_for_a_simclr_view_has_under_a_hundred_operators():
    needs("nvidia.dali")
    view = recipe("simclr", 16)[0]
    dali = DaliAugmenter(AFFINE, torch.float32, torch.device("cpu"), 2)
    tiles, table = case(view, 2)
    dali.make(dali.load(tiles), table, view)
    (built,) = dali.pipelines.values()
    assert len(built.pipeline._ops) < 100


def test_the_choice_between_back_ends_is_timed_and_kept(monkeypatch, tmp_path):
    needs("nvidia.dali")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    both = [kind(AFFINE, torch.float32, torch.device("cpu"), 2) for kind in (Augmenter, DaliAugmenter)]
    chosen = faster_augmenter(both, [plain(8)])
    (kept,) = tmp_path.rglob("*.json")
    seconds = json.loads(kept.read_text())["seconds"]
    assert set(seconds) == {"numba", "dali"} and seconds[chosen.name] == min(seconds.values())


def test_the_trial_refuses_a_back_end_that_gets_one_step_wrong():
    right = choose_augmenter("auto", [], MEAN, STD, torch.float32, torch.device("cpu"), 8)[0]

    class NoBlur(type(right)):
        def make(self, loaded, table, view):
            return super().make(loaded, np.where(np.arange(at.COLUMNS) == at.SIGMA, 0, table), view)

    assert view_mismatch(right, recipe("byol", 32)) is None
    assert "grey levels" in view_mismatch(NoBlur(**vars(right)), recipe("byol", 32)[1:])


@pytest.mark.parametrize("shape", [(256, 256), (60, 200), (10, 900)])
def test_crops_are_distributed_as_torchvisions(shape):
    torch.manual_seed(0)
    image = torch.empty(3, *shape)
    theirs = np.array([RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(800)])
    ours = draw(recipe("simclr", 32)[0], np.tile(shape, (4000, 1)), np.random.default_rng(0).random((4000, NUMBERS)))
    assert (ours[:, :2] >= 0).all()
    assert (ours[:, :2] + ours[:, 2:4] <= shape[::-1]).all()
    for column, other in enumerate([1, 0, 3, 2]):
        assert stats.ks_2samp(ours[:, column], theirs[:, other], method="asymp").pvalue > 0.001


def test_the_recipes_draw_the_published_chances_and_ranges():
    def drawn(view):
        return draw(view, np.full((20_000, 2), 256), np.random.default_rng(1).random((20_000, NUMBERS)))

    first, second = recipe("byol", 224)
    for view, spreads, blur, solarise, least_area in [
        (recipe("simclr", 224)[0], (0.8, 0.8, 0.8, 0.2), 0.5, 0, 0.08),
        (recipe("moco", 224)[1], (0.4, 0.4, 0.4, 0.1), 0.5, 0, 0.2),
        (first, (0.4, 0.4, 0.2, 0.1), 1, 0, 0.08),
        (second, (0.4, 0.4, 0.2, 0.1), 0.1, 0.2, 0.08),
    ]:
        table = drawn(view)
        shares = (table[:, [at.FLIP_X, at.FLIP_Y, at.JITTER, at.GREY, at.SIGMA, at.SOLARISE]] > 0).mean(0)
        assert shares == pytest.approx([0.5, 0, 0.8, 0.2, blur, solarise], abs=0.012)
        assert (table[:, at.WIDTH] * table[:, at.HEIGHT]).min() / 256**2 == pytest.approx(least_area, abs=0.003)
        steps, amounts = table[:, at.JITTER : at.HSV_HUE : 2], table[:, at.JITTER + 1 : at.HSV_HUE : 2]
        assert len(np.unique(steps, axis=0)) == 24 + 1
        for step, middle, spread in zip(ADJUST, (1, 1, 1, 0), spreads, strict=True):
            own = amounts[steps == step]
            assert (own.min(), own.max()) == pytest.approx((middle - spread, middle + spread), abs=0.002)

    table = drawn(recipe("srcl", 224)[0])
    _, orientations = np.unique(table[:, at.TRANSPOSE : at.FLIP_Y + 1], axis=0, return_counts=True)
    assert orientations / len(table) == pytest.approx([1 / 8] * 8, abs=0.01)
    assert np.abs(table[:, [at.HSV_HUE, at.HSV_GAIN]]).max(0) == pytest.approx([0.1, 0.1], abs=0.001)
    assert not table[:, [at.STAINED, at.JITTER, at.GREY, at.SOLARISE]].any()


def test_quarter_turns_without_a_flip_never_mirror():
    tile = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    table = draw(View(8, turns=True), np.full((40, 2), 8), np.random.default_rng(0).random((40, NUMBERS)))
    views = grey_levels(augment([tile] * 40, table, 8, AFFINE)).round().byte().permute(0, 2, 3, 1).numpy()
    assert {view.tobytes() for view in views} == {np.rot90(tile, k).tobytes() for k in range(4)}


def test_stain_jitter_scales_and_shifts_each_stain_by_itself():
    def colour(amounts):
        return 256 * np.exp(-np.array(amounts) @ STAINS) - 1

    tile = np.full((8, 8, 3), colour([0.8, 0.4, 0.1]).round(), np.uint8)
    table = draw(View(8, stain=0.1), np.array([[8, 8]]), np.zeros((1, NUMBERS)))
    table[0, at.STAIN : at.JITTER] = stain_maps(np.array([[1.5, 0.5, 1]]), np.array([[0, 0.1, -0.05]])).ravel()
    view = grey_levels(augment([tile], table, 8, AFFINE))
    assert view[0, :, 4, 4].numpy() == pytest.approx(colour([1.2, 0.3, 0.05]), abs=1)


def test_a_places_numbers_do_not_depend_on_the_others_asked_for():
    everyone = uniform(5, Purpose.VIEWS, (1, 2, 0), range(12), NUMBERS)
    assert np.array_equal(uniform(5, Purpose.VIEWS, (1, 2, 0), range(4, 8), NUMBERS), everyone[4:8])
    assert not np.isin(uniform(5, Purpose.VIEWS, (1, 2, 1), range(12), NUMBERS), everyone).any()


@pytest.mark.parametrize(
    "wrong", [{"size": 4}, {"area": (0.5, 0.2)}, {"stain": float("nan")}, {"sigma": (1, 9)}, {"jitter": (1, 1, 1, 1)}]
)
def test_a_view_that_cannot_be_made_is_refused(wrong):
    with pytest.raises(SlidewiseError, match="must be"):
        replace(plain(32), **wrong)
