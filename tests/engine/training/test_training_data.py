import os
import shutil
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import DEVICES, needs, run_command
from openslide import OpenSlide
from PIL import Image
from slide_files import corrupt_chunks, write_tiff
from stores import slide_bytes

from slidewise.engine.core.errors import SlidewiseError, StoppedError
from slidewise.engine.core.settings import Settings
from slidewise.engine.inputs.collect import collect
from slidewise.engine.inputs.fingerprint import fingerprint, patch_fingerprint
from slidewise.engine.pipeline.batches import slide_batches
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.stored import CodedLevel
from slidewise.engine.slides.svs import write_svs
from slidewise.engine.tissue.overview import read_overview
from slidewise.engine.tissue.scale import resolve_scale
from slidewise.engine.tissue.tiling import tile_slide
from slidewise.engine.training.data import decoding, members, reader, slide_cache
from slidewise.engine.training.data.corpus import open_corpus
from slidewise.engine.training.data.feed import Feed
from slidewise.engine.training.data.gallery import show_views
from slidewise.engine.training.data.reader import cut_on, cut_up
from slidewise.engine.training.data.recipes import Gallery, plain, recipe
from slidewise.engine.training.data.tile_map import Lattice
from slidewise.kernels.filters import InputFormat

TILE = 64
SETTINGS = Settings(tile=TILE)
CPU = torch.device("cpu")
VIEWS = (*recipe("simclr", 32), plain(TILE))
GREY_LEVELS = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}
pytestmark = pytest.mark.usefixtures("warm_reader")


@pytest.fixture(scope="module")
def archive(tmp_path_factory, kidney):
    """Three scales, stored tiles that do not line up with ours, a copy, glass, and a file that is no slide."""
    folder = tmp_path_factory.mktemp("archive")
    write_svs(folder / "a20.svs", kidney[256:1156, 256:1156], 0.5, "jpeg-rgb", chunk=48, downsamples=(1, 4))
    write_svs(folder / "b40.svs", kidney, 0.25, chunk=112, downsamples=(1, 4))
    write_tiff(folder / "c.tif", kidney[500:1100, 500:1100], 0.49, compression="zlib")
    write_svs(folder / "glass.svs", np.full((480, 480, 3), 243, np.uint8), 0.5, downsamples=(1,))
    shutil.copy(folder / "a20.svs", folder / "copy.svs")
    (folder / "junk.svs").write_bytes(b"no slide")
    return folder


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def corpus(archive, cache):
    return open_corpus(archive, SETTINGS, cache=cache)


@pytest.fixture
def reopen(corpus, archive, cache):
    """Without a child process, since the cache has all of these slides."""
    return lambda *paths, **options: open_corpus(
        paths or [seen.path for seen in corpus.sources], SETTINGS, cache=cache, **options
    )


@pytest.fixture
def patches(tmp_path):
    rng = np.random.default_rng(0)
    for folder, count in {"train/a": 14, "train/b": 10, "Validation/a": 3, "test/a": 4, "loose": 2}.items():
        (tmp_path / "patches" / folder).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 256, (*rng.integers(20, 90, 2), 3), np.uint8)
            Image.fromarray(pixels).save(tmp_path / "patches" / folder / f"{number}.png")
    return tmp_path / "patches"


@pytest.fixture
def in_process(monkeypatch):
    """What the reader's child would run is run here, where a test can count what it does."""
    slides = slide_cache.SlideCache()
    here = SimpleNamespace(call=lambda function, *arguments, **_: function(*arguments), close=slides.close)
    monkeypatch.setattr(decoding, "_slides", slides)
    monkeypatch.setattr(reader, "Worker", lambda: here)


def feed_of(corpus, views=VIEWS, **options):
    return Feed(corpus, views, **GREY_LEVELS | {"batch": 8, "seed": 0, "device": CPU} | options)


def epoch_of(corpus, views=VIEWS, epoch=0, start=0, steps=None, **options):
    with feed_of(corpus, views, **options) as feed:
        return list(islice(feed.batches(epoch, start), steps))


def joined(batches):
    """The ids, and each view, of all these batches."""
    return [torch.cat(parts).cpu() for parts in zip(*([batch.ids, *batch.views] for batch in batches), strict=True)]


def same(ours, theirs):
    return all(torch.equal(a, b) for a, b in zip(joined(ours), joined(theirs), strict=True))


def place_of(name):
    slide, _, corner = name.partition(" at ")
    return slide, *map(int, corner.split(", "))


def as_pixels(view):
    return view.permute(1, 2, 0).round().numpy()


def test_a_corpus_has_embeds_tiles_and_reports_what_it_left_out(corpus, archive):
    assert [seen.id for seen in corpus.sources] == ["a20", "b40", "c"]
    assert set(corpus.failed) == {"copy", "junk"}
    assert "duplicate of a20" in corpus.failed["copy"]
    assert "glass" in corpus.notes[-1]
    expected = set()
    for seen in corpus.sources:
        with open_slide(Path(seen.path)) as slide:
            scale = resolve_scale(slide.scale, None, None)
            grid = tile_slide(slide, scale, read_overview(slide, scale, 0), SETTINGS).grid
        expected |= {(seen.id, x, y) for x, y in grid.coords.tolist()}
        assert (seen.tiles, seen.fingerprint) == (len(grid), fingerprint(collect(seen.path).sources[0]))
    assert len(corpus) == len(expected) > 200
    assert {place_of(corpus.name(tile)) for tile in range(len(corpus))} == expected


def test_an_epoch_gives_every_tile_once_with_openslides_pixels(corpus):
    ids, views = joined(epoch_of(corpus, [plain(TILE)], batch=7))
    assert len(ids.unique()) == len(ids) == len(corpus) // 7 * 7
    slides = {seen.id: OpenSlide(seen.path) for seen in corpus.sources}
    for tile, view in zip(ids.tolist(), views, strict=True):
        slide, x, y = place_of(corpus.name(tile))
        side = {"a20": 64, "b40": 128, "c": 65}[slide]
        region = slides[slide].read_region((x, y), 0, (side, side)).convert("RGB")
        expected = region.resize(
            (TILE, TILE), Image.Resampling.BICUBIC if slide == "b40" else Image.Resampling.BILINEAR
        )
        assert np.abs(as_pixels(view) - np.asarray(expected)).max() <= (slide == "c")


def test_batches_do_not_depend_on_ranks_threads_or_the_starting_step(corpus):
    whole = epoch_of(corpus, batch=12, threads=1)
    assert same(epoch_of(corpus, batch=12, threads=5, start=7), whole[7:])
    ranks = [epoch_of(corpus, batch=12, rank=rank, world=3, start=3) for rank in range(3)]
    assert same([share for step in zip(*ranks, strict=True) for share in step], whole[3:])
    assert not torch.equal(*whole[0].views[:2])
    for other in ({"epoch": 1}, {"seed": 1}):
        assert (epoch_of(corpus, batch=12, steps=1, **other)[0].ids != whole[0].ids).float().mean() > 0.8


def test_a_stored_tile_is_decoded_far_fewer_times_than_tiles_lie_on_it(reopen, archive, monkeypatch, in_process):
    decoded, decode = [], CodedLevel.decode
    monkeypatch.setattr(CodedLevel, "decode", lambda level, index: decoded.append(index) or decode(level, index))
    epoch_of(reopen(archive / "a20.svs"), [plain(8)], batch=2)
    assert len(decoded) < 1.4 * len(set(decoded))  # tile by tile, it would be 2.3 times


def test_few_slides_stay_open_and_a_tiff_is_parsed_once(corpus, monkeypatch, in_process):
    expected, opened = epoch_of(corpus), []
    decoding._slides._parsed.clear()
    monkeypatch.setattr(slide_cache, "MAX_OPEN", 1)
    monkeypatch.setattr(slide_cache, "open_slide", lambda path: opened.append(path.name) or open_slide(path))

    def open_slides():
        targets = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return sum(target in {seen.path for seen in corpus.sources} for target in targets)

    before = open_slides()
    with feed_of(corpus, threads=1) as feed:
        assert same(list(feed.batches(0)), expected)
        assert open_slides() == before + 1
    assert open_slides() == before
    assert opened.count("a20.svs") == opened.count("b40.svs") == 1


def test_the_cache_spares_finding_tissue_and_the_digest_follows_the_data(corpus, reopen, archive, cache, monkeypatch):
    monkeypatch.setattr(members.Worker, "call", None)
    assert reopen().digest == corpus.digest
    few = reopen(max_tiles=20)
    assert [seen.tiles for seen in few.sources] == [20] * 3
    assert {few.name(tile) for tile in range(60)} < {corpus.name(tile) for tile in range(len(corpus))}
    kept = reopen(keep={"a20", "c"})
    assert [seen.id for seen in kept.sources] == ["a20", "c"]
    assert len({corpus.digest, few.digest, reopen(max_tiles=20).digest, kept.digest}) == 3
    with pytest.raises(SlidewiseError, match="not among the inputs: a2"):
        reopen(keep={"a2", "c"})
    with pytest.raises(SlidewiseError, match="nothing to train on"):
        reopen(keep=lambda name, patient: False)


def test_another_tiling_or_an_unfinished_cache_file_finds_the_tissue_again(corpus, archive, cache, tmp_path):
    shutil.copytree(cache, tmp_path / "cache")
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert open_corpus(archive, SETTINGS, cache=tmp_path / "cache").digest == corpus.digest
    dense = open_corpus(archive / "a20.svs", Settings(tile=TILE, overlap=32), cache=tmp_path / "cache")
    assert 3.5 < len(dense) / corpus.sources[0].tiles < 4.5


def test_a_manifests_patients_can_be_held_out(reopen, archive, tmp_path):
    (tmp_path / "m.csv").write_text(f"path,patient_id\n{archive}/a20.svs,P1\n{archive}/b40.svs,P2\n")
    kept = reopen(tmp_path / "m.csv", keep=lambda name, patient: patient != "P1")
    assert [(seen.id, seen.patient) for seen in kept.sources] == [("b40", "P2")]


def test_neighbours_are_the_adjacent_tiles_of_the_same_slide(corpus):
    ids, views = joined(epoch_of(corpus, [plain(16)], batch=len(corpus)))
    view_at = {place_of(corpus.name(tile)): view for tile, view in zip(ids.tolist(), views, strict=True)}
    batches = epoch_of(corpus, [plain(16)], neighbours=5, steps=8)
    assert not torch.cat([batch.has_neighbour for batch in batches]).all()
    for batch in batches:
        for tile, near, has in zip(batch.ids.tolist(), batch.neighbours, batch.has_neighbour, strict=True):
            slide, x, y = place_of(corpus.name(tile))
            steps = np.array([-1, 0, 1]) * {"a20": 64, "b40": 128, "c": 65}[slide]
            around = {(slide, x + dx, y + dy) for dx in steps for dy in steps if dx or dy} & set(view_at)
            found = {place for place in around for view in near[has] if torch.equal(view, view_at[place])}
            assert len(found) == has.sum() == min(5, len(around))
    (share,) = epoch_of(corpus, [plain(16)], neighbours=5, start=7, steps=1, rank=1, world=2)
    assert torch.equal(share.neighbours, batches[7].neighbours[4:])


@pytest.mark.parametrize("decoder", ["cpu", "cucim"])
def test_a_damaged_tile_is_named_and_replaced_alike_on_any_number_of_ranks(reopen, archive, tmp_path, decoder):
    if decoder == "cucim":
        needs("cucim.clara")
    path = Path(shutil.copy(archive / "a20.svs", tmp_path))
    corpus = reopen(path)
    _, x, y = place_of(corpus.name(len(corpus) // 2))
    sound = dict(zip(*(part.tolist() for part in joined(epoch_of(corpus, [plain(8)], batch=1))), strict=True))
    corrupt_chunks(path, [(y + 32) // 48 * 19 + (x + 32) // 48])
    corpus.members[0].__dict__["fingerprint"] = fingerprint(corpus.members[0].source)  # as if it had always been so
    with feed_of(corpus, [plain(8)], batch=4, decoder=decoder) as feed:
        batches = list(feed.batches(0))
    assert f"a20 at {x}, {y}" in feed.damaged
    assert 1 <= feed.substituted == len(feed.damaged) <= 4
    for tile, view in zip(*(part.tolist() for part in joined(batches)), strict=True):
        assert corpus.name(tile) not in feed.damaged
        assert view == sound[tile]
    assert all(len(batch.ids.unique()) == 4 for batch in batches)
    ranks = [epoch_of(corpus, [plain(8)], batch=4, rank=rank, world=2) for rank in range(2)]
    assert same([share for step in zip(*ranks, strict=True) for share in step], batches)


def test_a_run_outlives_a_replaced_slide_but_not_the_loss_of_all_its_data(reopen, archive, tmp_path):
    first, second = (Path(shutil.copy(archive / name, tmp_path)) for name in ("a20.svs", "b40.svs"))
    corpus = reopen(first, second)
    with feed_of(corpus, [plain(8)]) as feed:
        assert len(list(feed.batches(0))) == feed.steps
        second.touch()
        assert len(list(feed.batches(0))) == feed.steps
        assert not feed.damaged and not feed.failed
        shutil.copy(second, first)
        assert (joined(islice(feed.batches(1), 3))[0] >= corpus.sources[0].tiles).all()
        assert feed.failed == {"a20": "its file has changed since the run began"}
        second.unlink()
        with pytest.raises(StoppedError, match="still in reach"):
            list(feed.batches(2))


def test_a_patch_folder_leaves_out_val_and_test_unless_told(patches):
    corpus = open_corpus(patches)
    assert len(corpus) == 26
    assert corpus.notes[1:] == ["Left out the 4 images of the test split.", "Left out the 3 images of the val split."]
    assert corpus.sources[0].fingerprint == fingerprint(collect(patches).sources[0])
    marks = corpus.patch_fingerprints()
    assert patch_fingerprint(Path(shutil.copy(patches / "train/b/3.png", patches.parent / "moved.png"))) in marks
    assert patch_fingerprint(patches / "test/a/3.png") not in marks
    everything = open_corpus(patches, splits=("train", "val", "test"))
    assert (len(everything), len(open_corpus(patches / "test"))) == (33, 4)
    assert everything.digest != corpus.digest


def test_patches_of_any_shape_come_whole_and_a_broken_one_is_replaced(patches):
    (patches / "train/a/5.png").write_bytes((patches / "train/a/5.png").read_bytes()[:200])
    corpus = open_corpus(patches)
    with feed_of(corpus, batch=13) as feed:
        ids, *_, views = joined(feed.batches(0))
    assert list(feed.damaged) == [str(patches / "train/a/5.png")]
    assert len(ids.unique()) == 25
    for tile, view in zip(ids.tolist(), views, strict=True):
        with Image.open(corpus.name(tile)) as image:
            assert np.abs(as_pixels(view) - image.resize((TILE, TILE), Image.Resampling.BILINEAR)).max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neighbours": 4}, "need slides"),
        ({"batch": 27}, "more than the 26 tiles"),
        ({"world": 3}, "shared equally"),
        ({"augment": "opencv"}, "augment must be one of"),
    ],
)
def test_a_feed_that_cannot_work_is_refused(patches, options, message):
    with pytest.raises(SlidewiseError, match=message):
        feed_of(open_corpus(patches), **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("decoder", "library"), [("cucim", "cucim.clara"), ("nvimgcodec", "nvidia.nvimgcodec")])
def test_nvidias_decoders_and_dali_give_the_plain_paths_batches(corpus, device, decoder, library):
    needs(library), needs("nvidia.dali")
    views, augment = [recipe("srcl", TILE + 8)[0], plain(TILE + 8)], "dali" if decoder == "cucim" else "torch"
    with feed_of(corpus, views, decoder=decoder, augment=augment, device=torch.device(device), batch=24) as feed:
        ids, *ours = joined(islice(feed.batches(0), 2))
        assert feed.backends["decoder"] == " and ".join(sorted([decoder, "cpu"]))  # one slide is not JPEG
        assert (feed.backends["augment"] == "dali") == (augment == "dali")
    plain_ids, *expected = joined(epoch_of(corpus, views, batch=24, steps=2))
    assert torch.equal(ids, plain_ids)
    off = (torch.stack(ours) - torch.stack(expected)).abs()
    assert off.max() < (1 if device == "cpu" else 8)
    assert off.mean() < (0.05 if device == "cpu" else 0.6)


def test_a_decoder_that_was_asked_for_and_fits_no_slide_is_an_error(reopen, archive):
    needs("cucim.clara")
    with pytest.raises(SlidewiseError, match="cucim cannot be used on c: its tiles are not stored as JPEG"):
        feed_of(reopen(archive / "c.tif"), decoder="cucim")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("side", [40, 24])
def test_tiles_cut_on_the_device_are_those_cut_on_the_host(archive, device, side):
    needs("triton")
    with open_slide(archive / "a20.svs") as slide:
        grid = Lattice(0, (1, 1), (40, 40), (40, 40), 5).grid(np.array([[10, 10], [11, 10], [10, 11]]))
        (batch,) = slide_batches(slide.levels[0], grid, 3)
        chunks = {index: slide.levels[0].read(index) for index in batch.fresh}
    arguments = (batch, [0, 2], chunks, InputFormat(side, "bicubic", **GREY_LEVELS))
    assert np.array_equal(torch.stack(cut_on(torch.device(device), *arguments)).cpu(), cut_up(*arguments))


def test_the_views_command_draws_each_tile_beside_its_views_and_overwrites_nothing(patches, tmp_path):
    out = tmp_path / "grid.png"
    options = ("--size", 64, "--rows", 3, "--draws", 1, "--defaults", "published")
    done = run_command("preview", "swav", patches, "--out", out, *options)
    assert done.returncode == 0, done.stderr
    with Image.open(out) as picture, Image.open(done.stdout.splitlines()[0].removeprefix("Row 1: ")) as first:
        assert picture.size == (6 + 3 * 70 + 6 * 38, 22 + 3 * 70)
        tile = np.asarray(picture.crop((6, 22, 70, 86)), int)
        assert np.abs(tile - first.resize((64, 64), Image.Resampling.BILINEAR)).max() <= 1
    for path, message in [(out, "exists already"), (tmp_path / "grid.svs", "must name a .png")]:
        with pytest.raises(SlidewiseError, match=message):
            show_views(patches, path, VIEWS)
    assert len(show_views(patches, out, VIEWS, gallery=Gallery(rows=64, draws=1), overwrite=True).tiles) == 26


def test_a_preview_opens_only_the_slides_that_it_needs(tmp_path, monkeypatch):
    for number in range(8):
        (tmp_path / f"{number}.svs").write_bytes(slide_bytes(0, 0.5) + bytes(number) if number % 2 else b"damaged")
    opened, survey = [], members.TissueFinder.find
    monkeypatch.setattr(
        members.TissueFinder, "find", lambda *given: opened.append(given[1].source.id) or survey(*given)
    )
    shown = show_views(tmp_path, tmp_path / "grid.png", VIEWS, gallery=Gallery(rows=2, draws=1))
    sound = {name for name in opened if int(name) % 2}
    assert len(sound) == len(shown.tiles) == 2 and {name.split()[0] for name in shown.tiles} <= sound
    assert set(opened) - sound <= set(shown.failed) and not sound & set(shown.failed)
