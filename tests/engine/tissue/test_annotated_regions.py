"""Embedding only the tissue inside annotated regions."""

import hashlib

import numpy as np
import pytest
from annotation_files import aperio, asap, geojson, halo, ring
from stores import pixels, provenance, put, read, served, snapshot

from slidewise.engine import SlidewiseError, inspect
from slidewise.engine.inputs.fingerprint import selection_fingerprint
from slidewise.engine.inputs.regions import with_regions
from slidewise.engine.inputs.source import Source
from slidewise.engine.slides.svs import write_svs

# Tissue fills the left half of the slide. The tumour's outline runs on over the glass.
TUMOUR = ("Tumor", ring(0, 1024, 0, 512))
FOLD = ("Ignore*", ring(256, 512, 0, 256))
STROMA = ("Stroma", ring(0, 512, 768, 1024))
IN_TUMOUR = [[0, 0], [0, 256], [256, 256]]


@pytest.fixture
def run(tmp_path, embedder):
    picture = pixels("glass").copy()
    picture[:, :512] = np.tile(pixels(0)[384:640, 384:640], (4, 2, 1))
    (tmp_path / "in/sub").mkdir(parents=True)
    write_svs(tmp_path / "in/sub/a.svs", picture, 0.5, downsamples=(1, 4))
    (tmp_path / "drawn").mkdir()

    def run(text=None, name="a.xml", **options):
        if text:
            put(tmp_path / "drawn" / name, text)
        options = options if "masks" in options else {"regions": tmp_path / "drawn"} | options
        [record] = embedder.embed(tmp_path / "in", tmp_path / "store", **options).records
        return read(tmp_path / "store", "sub/a", "coords").tolist() if record.status == "done" else record.reason

    return run


@pytest.mark.parametrize(
    ("write", "name"), [(geojson, "a.svs.geojson"), (asap, "sub/a.xml"), (aperio, "a.XML"), (halo, "a.annotations")]
)
def test_only_the_tissue_of_the_class_is_embedded(run, write, name):
    assert run(write(TUMOUR, FOLD, STROMA), name, region_classes="tumor") == IN_TUMOUR


def test_all_classes_less_the_exclusions_and_inspect_agrees(run, tmp_path):
    assert run(asap(TUMOUR, ("Exclusion", FOLD[1]), STROMA)) == [*IN_TUMOUR, [0, 768], [256, 768]]
    [survey] = inspect(tmp_path / "in", regions=tmp_path / "drawn", region_classes=["Stroma"])
    assert survey.tiles == 2


def test_changed_regions_or_classes_are_never_taken_for_done(run, tmp_path):
    store = tmp_path / "store"
    assert run(geojson(TUMOUR, FOLD, STROMA), region_classes=["Tumor"]) == IN_TUMOUR
    assert provenance(store, "sub/a")["settings"]["regions"] == ["tumor"]
    before = snapshot(store)
    assert run(region_classes=["TUMOR"]) == IN_TUMOUR
    for options in ({"region_classes": ["Stroma"]}, {}, {"regions": None}):
        with pytest.raises(SlidewiseError, match="regions is"):
            run(**options)
    assert run(geojson(TUMOUR), region_classes=["Tumor"]).startswith("its regions have changed")
    assert (served(store), snapshot(store)) == ([], before)
    assert len(run(region_classes=["Tumor"], overwrite=True)) == 4


def test_a_slide_without_regions_says_why(run, tmp_path):
    assert "it has no file of regions" in run()
    assert run(geojson()) == "a.xml holds no region to embed"
    assert run(geojson(("Tumor", ring(700, 900, 0, 512)))) == "no tissue lies inside the regions in a.xml"
    assert "its regions in a.xml cannot be used" in run("<svg/>")
    with pytest.raises(SlidewiseError, match=r"No region has the class tumour\. The classes are: Stroma, Tumor"):
        run(geojson(TUMOUR, STROMA), region_classes="Tumour")
    put(tmp_path / "drawn/b.xml", geojson(TUMOUR))
    assert run(geojson(STROMA), region_classes="Tumor") == "a.xml has no region of the class tumor (it has: Stroma)"
    assert "several files" in run(geojson(STROMA), "a.geojson")
    with pytest.raises(SlidewiseError, match="needs --regions"):
        run(regions=None, region_classes="Tumor")


def test_a_mask_leaves_out_its_ignored_regions(run, tmp_path):
    tiles = run(geojson(TUMOUR, FOLD), "sub/a.geojson", masks=tmp_path / "drawn")
    assert tiles == [[x, y] for y in (0, 256) for x in (0, 256, 512, 768) if (x, y) != (256, 0)]


@pytest.mark.parametrize(
    ("slide", "regions", "is_kept"),
    [("a.svs", [TUMOUR], True), ("a.svs", [TUMOUR, FOLD], False), ("a.scn", [TUMOUR], False)],
)
def test_what_0_2_stored_under_a_mask_stays_done_unless_it_was_misread(tmp_path, slide, regions, is_kept):
    mask = put(tmp_path / "a.geojson", geojson(*regions))
    stored = hashlib.sha256(mask.read_bytes()).hexdigest()[:32]
    assert (selection_fingerprint(Source("a", tmp_path / slide, mask=mask)) == stored) == is_kept


def test_a_file_of_regions_may_name_its_slide_by_the_barcode_alone(tmp_path):
    barcode = "TCGA-A6-2686-01Z-00-DX1"
    drawn = put(tmp_path / f"{barcode}.geojson", geojson(TUMOUR))
    sources = [Source(f"{name}.0540a027-2a0c-46c7-9af0-7b8672631de7", tmp_path) for name in (barcode, f"{barcode}0")]
    named, other = with_regions(sources, tmp_path, ())
    assert named.regions.path == drawn
    assert "no file of regions" in other.problem
