"""The viewer's page, in real headless browsers. The tests share one Chromium and, where they can, one server."""

import csv
import io
import json
import re
import shlex
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import slide_files as files
import stores
import torch
from bag_stores import invoke, measured_cohort, read_csv, save_model
from browsers import chromium, require
from conftest import needs
from mosaics import PATCH_PX, write_mosaics
from PIL import Image
from tool_files import write_trident
from typer.testing import CliRunner

from slidewise import viewer
from slidewise.cli.main import make_app
from slidewise.cli.view import relink
from slidewise.engine import Runtime, Settings, Store, embed, import_features
from slidewise.probes import paint_scores
from slidewise.probes.cohort.dataset import FittedOn
from slidewise.probes.mil.bags import Bag, Piece
from slidewise.probes.mil.evaluation import classify_slides
from slidewise.probes.mil.settings import Mil
from slidewise.probes.predict.tiles import TileModel
from slidewise.probes.report.palette import class_colours
from slidewise.probes.scoring.saved import SavedModel

needs("playwright.sync_api")
needs("fastapi")

from browsing import (  # noqa: E402
    add_class,
    choose_class,
    download,
    drawn,
    expect,
    expect_counts,
    middle_of,
    open_at,
    painted,
    place_of,
    tab,
    wait_for_place,
)  # fmt: skip

MARKUP = unicodedata.normalize("NFD", "<img src=x onerror=alert(1)> & #Müller")
CLASSES = ("adenoma", "carcinoma", "healthy", "serrated", "<b>villous")
SQUARE = [[256, 256], [768, 256], [768, 768], [256, 768], [256, 256]]


def save_probe(run, store, classes, seed):
    """A probe with random weights. Returns a function from a slide's features to the numbers of their classes."""
    slide = store["a"]
    centre = np.array(slide.features).mean(0)
    weights = np.random.default_rng(seed).normal(size=(len(classes), len(centre))).astype(np.float32)
    tensors = {
        "centre": torch.tensor(centre),
        "weights": torch.tensor(100 * weights),
        "bias": torch.zeros(len(classes)),
    }
    save_model(run, SavedModel("linear", store.encoders[0], tuple(classes), tensors, {}, FittedOn.of(slide)))
    return lambda features: ((features - centre) @ weights.T).argmax(1)


def legend_colours(page, legend="#legend"):
    colours = page.locator(f"{legend} .swatch").evaluate_all("all => all.map(swatch => swatch.style.backgroundColor)")
    return np.array([re.findall(r"\d+", colour) for colour in colours], int)


def press_at_once(page, *keys):
    """With no pause in which the page could catch up."""
    press = "key => document.activeElement.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true}))"
    page.evaluate(f"keys => keys.forEach({press})", keys)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def store(folder, embedder):
    for variant, name in enumerate(["a", "b", MARKUP]):
        stores.slide(folder / "slides" / f"{name}.svs", variant)
    stores.put(folder / "slides" / "broken.svs", "no slide")
    rows = f"a.svs,P1\nb.svs,P2\n{MARKUP}.svs,P3\nbroken.svs,P4\n"
    return embedder.embed(
        stores.put(folder / "slides" / "all.csv", f"path,patient_id\n{rows}"), folder / "my store"
    ).store


@pytest.fixture(scope="module")
def classes_of(folder, store):
    save_probe(folder / "two" / "run", store, "xy", 1)
    return save_probe(folder / "five" / "run", store, CLASSES, 0)


@pytest.fixture(scope="module")
def address(folder, store, classes_of):
    geometry = {"type": "Polygon", "coordinates": [SQUARE]}
    region = {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": "carcinoma"}}}
    stores.put(folder / "annotations" / "a.geojson", json.dumps([region]))
    paint_scores(store, "a", {"depth": store["a"].coords[:, 1]}, layer=folder / "mine")
    paint_scores(store, "a", np.where(store["a"].coords[:, 1] < 512, "upper", "lower"), layer=folder / "halves")
    options = {
        "models": [folder / "five" / "run", folder / "two" / "run"],
        "layers": [folder / "mine", folder / "halves"],
        "labels": stores.put(folder / "labels.csv", "slide_id,label\na,<i>high grade\nb,low grade\n"),
        "annotations": folder / "annotations",
    }
    with viewer.serve(store, **options) as address:
        yield address


@pytest.fixture(scope="module")
def shared_page(browser, address):
    with tab(browser, address) as page:
        yield page


@pytest.fixture
def page(shared_page, address):
    """The slide a at half size, with no class yet."""
    page = shared_page
    for each in page.request.get(f"{address}api/teaching").json()["classes"]:
        page.request.post(f"{address}api/remove-class", params={"name": each["name"]})
    page.evaluate("() => { history.replaceState(null, '', '#slide=a&x=512&y=512&z=-1'); sessionStorage.clear() }")
    page.reload()
    drawn(page)
    return page


def choose_overlay(page, group, label):
    option = page.locator(f"optgroup[label='{group}'] option").get_by_text(label, exact=True)
    page.select_option("#overlay", option.get_attribute("value"))
    painted(page)


@pytest.mark.slow
def test_the_main_path(page, tmp_path):
    """Open a slide, search, follow a hit, teach two classes, rank, download and reload."""
    page.fill("#filter", "P2")
    expect(page.locator(".row.done")).to_have_count(1)
    page.click(".row")
    drawn(page)
    assert page.title() == "b · Slidewise"
    page.fill("#filter", "")

    on_screen = open_at(page, "a", 512, 512, -1)
    page.mouse.click(*on_screen(300, 600))
    wait_for_place(page, "qx=256&qy=512")
    expect(page.locator("#legend")).to_contain_text("Cosine")
    expect(page.locator("#hits canvas")).to_have_count(24)
    page.select_option("#exclude", "patient")
    page.keyboard.press("n")
    expect(page.locator("#hits a").first).to_have_attribute("aria-current", "true")
    assert place_of(page)["slide"] != "a"

    on_screen = open_at(page, "a", 512, 512, -1)
    add_class(page, "cortex")
    page.mouse.click(*on_screen(300, 600))
    add_class(page, "edge")
    page.mouse.click(*on_screen(600, 300))
    assert page.evaluate("document.activeElement.id") == "map"
    page.locator("#hits .chip").first.click()
    expect_counts(page, 2, 1)
    expect(page.locator("#legend")).to_contain_text("Learnt from 3 examples")
    page.click("#unsure-tab")
    expect(page.locator("#unsure-tiles canvas")).to_have_count(12)
    page.select_option("#order", "edge")
    expect(page.locator(".share")).to_have_count(3)
    assert download(page, tmp_path).read_text("utf-8-sig").count("cortex") == 2
    page.reload()
    expect_counts(page, 2, 1)
    expect(page.locator("#legend")).to_contain_text("Learnt from 3 examples")


@pytest.mark.slow
def test_the_main_path_in_firefox(store, empty_network, tmp_path):
    """In a network that has only loopback, so that Firefox can reach nobody, whatever its preferences say."""
    require("firefox-esr")
    needs("marionette_driver")
    script = Path(stores.__file__).with_name("firefox.py")
    with empty_network.job([sys.executable, script, store.root, tmp_path]) as process:
        _, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors


def test_filter_zoom_click_follow_and_go_back(page, store):
    expect(page.locator(".row.done")).to_have_count(3)
    page.fill("#filter", "NOT supported")
    page.click(".row")
    expect(page.locator("#message")).to_contain_text("This slide failed: its format is not supported")
    for typed, count in {"high grade": 1, "xyz": 0, "muller": 1, "grade": 2, "Müller": 1}.items():
        page.fill("#filter", typed)
        expect(page.locator(".row")).to_have_count(count)
    page.keyboard.press("Enter")
    drawn(page)
    assert page.inner_text("#name") == MARKUP and page.locator("main img, #list img, #list i").count() == 0
    assert page.title() == f"{MARKUP} · Slidewise"

    middle = middle_of(page)
    page.mouse.move(*middle)
    page.mouse.wheel(0, -200)
    expect(page).to_have_url(re.compile("z=0?\\.|z=1"))
    page.get_by_role("button", name="20×").click()
    wait_for_place(page, "z=0")
    assert page.inner_text("#length") == "50 µm" and page.locator("#bar").bounding_box()["width"] == 100

    page.mouse.click(middle[0] - 100, middle[1] + 60)
    wait_for_place(page, "qx=256&qy=512")
    chosen = place_of(page)
    page.select_option("#exclude", "slide")
    expect(page.locator("#hits canvas")).to_have_count(min(24, len(store["a"]) + len(store["b"])))
    expect(page.locator("#hits a", has_text="onerror")).to_have_count(0)
    page.click("#hits a")
    query = store[MARKUP].features[store[MARKUP].coords.tolist().index([256, 512])]
    cosines = {name: torch.cosine_similarity(*map(torch.tensor, (store[name].features, query))) for name in "ab"}
    best = max(cosines, key=lambda name: cosines[name].max())
    x, y = store[best].coords[cosines[best].argmax()].tolist()
    expect(page.locator("#name")).to_have_text(best)
    assert (place_of(page)["hx"], place_of(page)["hy"]) == (str(x), str(y))
    drawn(page)
    assert middle_of(page, ".hit-outline") == pytest.approx(middle_of(page), abs=2)

    page.keyboard.press("n")
    expect(page.locator("#hits a").nth(1)).to_have_attribute("aria-current", "true")
    for _ in range(3):
        page.go_back()
    expect(page.locator("#name")).to_have_text(MARKUP)
    assert place_of(page) == chosen


def test_the_banners_command_relinks_a_moved_slide(page, folder, store):
    moved = folder / "elsewhere" / "renamed.svs"
    moved.parent.mkdir()
    (folder / "slides" / "b.svs").rename(moved)
    page.keyboard.press("j")
    expect(page.locator("#notices")).to_contain_text("no longer at")
    page.select_option("#overlay", "components")
    expect(page.locator("#legend")).to_contain_text("Component 3")

    advice = shlex.split(page.inner_text("#notices").split("`")[1])
    assert advice[:2] == ["slidewise", "relink"] and advice[3] == "FOLDER"
    assert invoke(relink, advice[2], moved.parent).exit_code == 0
    page.reload()
    drawn(page)
    assert page.inner_text("#notices") == ""


def test_an_address_keeps_its_model(page, browser, folder, store):
    choose_overlay(page, "five/run", "Classes")
    expect(page.locator("#layers-title")).to_have_text("five/run · Classes")
    assert (legend_colours(page) == class_colours(5)).all() and page.locator("#legend b").count() == 0
    five = page.evaluate("location.hash.slice(1)")
    choose_overlay(page, "two/run", "Probability: y")
    two = page.evaluate("location.hash.slice(1)")
    assert place_of(page)["overlay"].startswith("two/run@")

    with viewer.serve(store, models=[folder / "two" / "run"]) as address, tab(browser, address, two) as other:
        expect(other.locator("#layers-title")).to_have_text("run · Probability: y")
        other.goto(f"{address}#{five.replace('five%2F', '')}")  # as if it had been the only run of that name
        expect(other.locator("#notices")).to_contain_text("which this viewer does not have")
        assert other.locator(".overlay canvas").count() == 0


def test_arrows_pan_after_a_menu_was_used(page):
    page.keyboard.press("Enter")
    page.focus("#exclude")
    page.select_option("#exclude", "patient")
    page.keyboard.press("N")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowLeft")
    page.wait_for_function("() => location.hash.includes('hx=') && location.hash.includes('&x=')")
    assert page.input_value("#exclude") == "patient" and place_of(page)["slide"] != "a"

    page.click("#opacity")
    opacity = page.input_value("#opacity")
    page.keyboard.press("0")
    wait_for_place(page, "x=512")
    page.click("#opacity")
    page.keyboard.press("ArrowRight")
    page.wait_for_function("() => !location.hash.includes('&x=512&')")
    assert page.input_value("#opacity") == opacity


def test_the_footer_follows_the_crosshair_and_the_overlay(page, store, classes_of):
    slide = store["a"]
    row = slide.coords.tolist().index([512, 512])
    page.mouse.move(*open_at(page, "a", 600, 600, -1)(600, 600))
    choose_overlay(page, "five/run", "Classes")
    expect(page.locator("#readout")).to_contain_text(CLASSES[classes_of(slide.features)[row]])
    choose_overlay(page, "Tile quality", "Focus")
    expect(page.locator("#readout")).to_contain_text(f"focus {slide.focus[row]:.2f}")
    page.keyboard.press("ArrowUp")
    expect(page.locator("#crosshair")).to_be_visible()
    above = slide.coords.tolist().index([512, 256])
    expect(page.locator("#readout")).to_contain_text(f"focus {slide.focus[above]:.2f}")
    choose_overlay(page, "Tile quality", "Tissue share")
    expect(page.locator("#readout")).to_contain_text(f"tissue share {slide.tissue_share[above]:.2f}")


def test_no_quick_key_press_is_dropped(page):
    step = 2 * round(page.locator("#map").bounding_box()["width"] / 4)
    press_at_once(page, "ArrowRight", "ArrowRight", "ArrowLeft", "ArrowRight", "+", "+", "-", "+")
    wait_for_place(page, "z=1")
    assert int(place_of(page)["x"]) == pytest.approx(512 + 2 * step, abs=4)
    press_at_once(page, "K", "J", "j", "0", "Enter", "n", "N", "n")
    expect(page.locator("#hits a").nth(2)).to_have_attribute("aria-current", "true")
    assert place_of(page)["from"] == "b"


def test_the_address_holds_the_place_that_is_shown(page):
    page.keyboard.press("Enter")
    page.select_option("#exclude", "slide")
    expect(page.locator("#hits a").first).to_be_visible()
    press_at_once(page, "ArrowRight", "n")
    wait = "() => new Promise(resolve => setTimeout(resolve, 400))"  # for any late write of the view that was left
    page.evaluate(wait)
    drawn(page)
    assert place_of(page)["slide"] != "a"
    page.reload()
    drawn(page)
    assert middle_of(page, ".hit-outline") == pytest.approx(middle_of(page), abs=2)
    page.go_back()
    assert place_of(page)["slide"] == "a" and int(place_of(page)["x"]) > 512


def test_a_slow_double_click_only_zooms(page):
    def double_click(between):
        page.mouse.click(*middle_of(page))
        between()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)

    double_click(lambda: wait_for_place(page, "from=a"))
    wait_for_place(page, "z=0")
    assert not {"from", "overlay"} & place_of(page).keys()
    add_class(page, "one")
    double_click(lambda: expect_counts(page, 1))
    wait_for_place(page, "z=1")
    expect_counts(page, 0)


def test_the_overlay_card_folds_and_keeps_its_opacity(page):
    page.select_option("#overlay", "tissue")
    page.fill("#opacity", "0.3")
    page.keyboard.press("j")
    page.click("#layers-title")
    expect(page.locator("#overlay")).to_be_hidden()
    page.reload()
    drawn(page)
    box = page.locator("#layers").bounding_box()
    assert box["width"] * box["height"] < 100 * 40
    expect(page.locator(".overlay")).to_have_css("opacity", "0.3")


def test_labels_predictions_annotations_and_layers_are_shown(page, store, classes_of):
    shares = np.bincount(classes_of(store["a"].features)) / len(store["a"])
    expect(page.locator("#verdicts")).to_contain_text("label: <i>high grade")
    prediction = f"five/run predicts: {CLASSES[shares.argmax()]} in {shares.max():.0%} of the tiles"
    expect(page.locator("#verdicts")).to_contain_text(prediction)

    expect(page.locator("#annotation-key")).to_have_text("carcinoma")
    [colour] = legend_colours(page, "#annotation-key")
    assert (colour == class_colours(5)[CLASSES.index("carcinoma")]).all()
    x, y = open_at(page, "a", 512, 512, -1)(256, 400)

    def edge():
        clip = {"x": x - 1, "y": y, "width": 2, "height": 1}
        return np.asarray(Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB"))[0].tolist()

    assert colour.tolist() in edge()
    page.keyboard.press("a")
    assert colour.tolist() not in edge()

    choose_overlay(page, "mine", "depth")
    page.keyboard.press("0")
    expect(page.locator("#readout")).to_contain_text("depth 512")
    choose_overlay(page, "halves", "Classes")
    expect(page.locator("#readout")).to_contain_text("lower")
    page.keyboard.press("j")
    expect(page.locator("#legend")).to_contain_text("no scores for this slide")


def test_labels_survive_mistakes_and_names_stay_text(page, tmp_path):
    names = ["=1+1", '<img src=x onerror=alert(1)>, "腺癌"']
    for name in names:
        add_class(page, name)
    page.fill("#class-name", "NA")
    page.keyboard.press("Enter")
    expect(page.locator("#teaching-problem")).to_contain_text("Choose another name")
    page.keyboard.press("Escape")
    open_at(page, "a", 600, 600, -1)
    press_at_once(page, "1", "ArrowUp", "2", "ArrowLeft", "2", "Delete")
    page.keyboard.press("Control+z")
    expect(page.locator("#legend")).to_contain_text("Learnt from 3 examples")
    expect_counts(page, 1, 2)
    expect(page.locator("#readout")).to_contain_text(f"marked as {names[1]}")
    assert page.locator("aside img, main img").count() == 0 and page.locator(".label-dot").count() == 3

    table = download(page, tmp_path)
    with table.open(encoding="utf-8-sig", newline="") as file:
        assert {row["label"] for row in csv.DictReader(file)} == {"'=1+1", names[1]}
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Remove =1+1").click()
    expect_counts(page, 2)
    for button, counts in [("#undo", (1, 2)), ("#redo", (2,)), ("#undo", (1, 2))]:
        page.click(button)
        expect_counts(page, *counts)
    page.once("dialog", lambda dialog: dialog.accept("renamed"))
    page.get_by_label("Rename =1+1").click()
    expect(page.locator(".choose .line").first).to_have_text("renamed")
    page.set_input_files("#table", table)
    expect(page.locator("#loaded")).to_contain_text("disagrees on 1 tile")
    page.click("#loaded button")
    expect(page.locator(".choose .line")).to_have_text(["renamed", names[1], names[0]])
    expect_counts(page, 0, 2, 1)


def test_a_class_whose_labels_are_not_in_use_is_not_removed_unasked(page, store):
    with (store.root / "clicked-labels.jsonl").open("a") as journal:
        print(json.dumps({"labels": [[["away", 0, 0, "fingerprint", 256], "tumour"]]}), file=journal)
    page.reload()
    expect_counts(page, 0)
    asked = []
    page.once("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    page.get_by_label("Remove tumour").click()
    assert "1 label, including 1 not in use here" in asked[0]
    expect_counts(page, 0)


def test_the_chosen_tiles_card_labels_only_the_version_that_it_shows(page, address):
    add_class(page, "tumour")
    page.keyboard.press("Escape")
    page.goto(f"{address}#slide=a&from=a&qx=256&qy=512")
    expect(page.locator("#hits .hit").first).to_be_visible()
    with page.expect_request("**/api/label?*") as sent:
        page.click("#query .chip")
    assert f"version={page.request.get(f'{address}api/slide?slide=a').json()['version']}" in sent.value.url
    expect_counts(page, 1)


@pytest.mark.slow
def test_models_of_classes_values_and_survival_are_shown_beside_the_truth(browser, tmp_path):
    store, labels = measured_cohort(tmp_path, 20)
    runs = {"class": "site", "value": "dose", "survival": None}
    answers = {}
    for target, column in runs.items():
        settings = Mil(target=target, folds=2, epochs=1, patience=1)
        classify_slides(store, labels, tmp_path / target, settings, label_column=column, site_column="none")
        model = TileModel.load(tmp_path / target)
        scores = model.apply(Bag("p00a", [Piece(Store(store)["p00a"])]))
        answers[target] = model.answer(scores.bag)
    truth = read_csv(labels)[0]
    served = viewer.serve(store, models=[tmp_path / target for target in runs], labels=labels)
    with served as address, tab(browser, address, "slide=p00a&x=8&y=8&z=2") as page:
        expected = [
            "site: A",
            f"dose: {float(truth['dose']):g}",
            f"{'event' if truth['event'] == '1' else 'censored'} at {truth['time']}",
            f"class predicts: {answers['class']['predicted']}, probability",
            f"value predicts: dose {answers['value']['predicted']:.4g}",
            f"survival predicts: {answers['survival']['risk_group']} risk",
        ]
        expect(page.locator("#verdicts p")).to_contain_text(expected)
        choose_overlay(page, "survival", "Attention")
        shown = re.search(r"([\d.]+)× an even share", page.inner_text("#readout"))[1]
        assert float(shown) == pytest.approx(6 * scores.tiles[0, 0], rel=0.06)


def test_imported_features_are_searched_and_taught_without_their_slides(browser, tmp_path):
    corners = 256 * np.array(list(np.ndindex(4, 4)))
    features = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)
    write_trident(tmp_path / "job", "a", features, corners, (1024, 1024))
    store = import_features(tmp_path / "job", tmp_path / "store", "theirs").store
    with viewer.serve(store) as address, tab(browser, address, "slide=a") as page:
        expect(page.locator("#notices")).to_contain_text("--slides")
        choose_overlay(page, "Tile quality", "Focus")
        expect(page.locator("#legend")).to_contain_text("without tile quality")
        page.keyboard.press("Enter")
        expect(page.locator("#hits a")).to_have_count(15)
        for number, name in enumerate("xy"):
            add_class(page, name)
            page.locator("#hits .chips").nth(number).locator(".chip").nth(number).click()
        expect(page.locator("#legend")).to_contain_text("Learnt from 2 examples")
        assert page.locator(".overlay canvas").count() > 0


@pytest.mark.slow
def test_ten_clicks_a_class_teach_real_colon_tissue(browser, real_data, tmp_path):
    classes = {"AC": "adenocarcinoma", "H": "healthy"}
    truth = write_mosaics(real_data / "colon" / "train", tmp_path / "slides", list(classes), slides=4, side=6)
    settings = Settings(tile=PATCH_PX, min_tissue=0.01)
    store = embed(tmp_path / "slides", tmp_path / "store", "resnet18", settings, Runtime(device="cpu")).store
    corners = {name: list(map(tuple, store[name].coords.tolist())) for name in truth}
    clicked = set()
    with viewer.serve(store) as address, tab(browser, address) as page:
        for name in classes.values():
            add_class(page, name)
        for slide in ("mosaic-1", "mosaic-2"):
            on_screen = open_at(page, slide, 1000, 672, -1.5)  # clear of the overlay's card
            for number, (code, name) in enumerate(classes.items(), 1):
                choose_class(page, number)
                for x, y in [corner for corner in corners[slide] if truth[slide][corner] == code][::2][:5]:
                    page.mouse.click(*on_screen(x + 112, y + 112))
                    clicked.add((slide, str(x), str(y), name))
        expect_counts(page, 10, 10)
        expect(page.locator("#legend")).to_contain_text("Learnt from 20 examples")

        right = []
        for slide in ("mosaic-0", "mosaic-3"):  # on which nothing was clicked
            on_screen = open_at(page, slide, 1000, 672, -1.5)
            painted(page)
            for x, y in corners[slide]:
                page.mouse.move(*on_screen(x + 112, y + 112))
                right.append(classes[truth[slide][x, y]] in page.inner_text("#readout"))
        print(f"{sum(right)} of {len(right)} unseen tiles are painted with their true class")
        assert len(right) > 60 and np.mean(right) > 0.8  # a guess gets half
        page.select_option("#order", "adenocarcinoma")
        expect(page.locator(".share")).to_have_count(4)
        assert page.locator(".row .line:not(.quiet)").all_inner_texts() == sorted(truth, reverse=True)
        table = download(page, tmp_path)

    with table.open(encoding="utf-8-sig", newline="") as file:
        assert set(map(tuple, list(csv.reader(file))[1:])) == clicked
    arguments = ["probe", "linear", store.root, "--labels", table, "--out", tmp_path / "probe"]
    result = CliRunner().invoke(make_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    results = json.loads((tmp_path / "probe" / "results.json").read_text())
    assert results["tiles"] == 20 and results["classes"] == list(classes.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overlap", "mpp", "zoom", "density"),
    [(0, (0.5, 0.5), -1.3, 1), (96, (0.37, 0.37), -1, 1), (0, (0.25, 0.5), -2, 2)],
)
def test_overlays_and_pixels_lie_where_the_tiles_are(browser, embedder, tmp_path, overlap, mpp, zoom, density):
    """Each point of a screenshot is compared with the slide, and with the class of the tile that should be there."""
    pixels = stores.pixels(0)
    path = files.write_tiff(tmp_path / "a.tif", pixels, mpp, factors=(1, 4))
    store = embedder.embed(path, tmp_path / "store", Settings(tile=192, overlap=overlap)).store
    slide = store["a"]
    coords = slide.coords
    rng = np.random.default_rng(0)
    size = np.array([slide.attrs["patch_size_level0"], slide.attrs["patch_height_level0"]])
    classes = save_probe(tmp_path / "run", store, "xyz", 0)(slide.features)
    assert len(set(classes)) > 1

    place = f"slide=a&x=500&y=520&z={zoom}"
    with viewer.serve(store, models=[tmp_path / "run"]) as address, tab(browser, address, place, density) as page:

        def screenshot():
            page.wait_for_function(
                "() => [...document.querySelectorAll('.leaflet-tile')].every(t => t.style.opacity == 1)"
            )
            page.evaluate("document.querySelectorAll('.card, #crosshair').forEach(card => card.style.opacity = 0)")
            return np.asarray(Image.open(io.BytesIO(page.locator("#map").screenshot())).convert("RGB"))

        drawn(page)
        plain = screenshot()
        page.fill("#opacity", "1")
        choose_overlay(page, "run", "Classes")
        coloured = screenshot()
        colours = legend_colours(page)

    step = 2**-zoom / density * min(mpp) / np.array(mpp)  # level-0 pixels per pixel of the screenshot
    corner = (500, 520) - np.array(plain.shape[1::-1]) / 2 * step
    on_screen = rng.integers((20 - corner) / step, (1000 - corner) / step, (3000, 2))

    def class_at(points):
        within = (points[:, None] - coords) / size
        distances = np.where(((within >= 0) & (within < 1)).all(2), np.square(within - 0.5).sum(2), np.inf)
        return np.where(np.isfinite(distances.min(1)), classes[distances.argmin(1)], -1)

    points, slack = corner + (on_screen + 0.5) * step, 2 * density * step  # Leaflet rounds to whole CSS pixels
    expected = class_at(points)
    clear = np.all([class_at(points + slack * (i, j)) == expected for i in (-1, 1) for j in (-1, 1)], axis=0)
    under, over = (picture[on_screen[:, 1], on_screen[:, 0]] for picture in (plain, coloured))
    assert clear.mean() > 0.8 and (expected < 0).any()
    assert files.difference(over, np.where(expected[:, None] < 0, under, colours[expected]))[clear].max() <= 2

    def error(shift):
        x, y = (points + shift * step).astype(int).T
        return files.difference(under, pixels[y, x]).mean()

    shifts = [np.array((i, j)) for i in range(-4, 5) for j in range(-4, 5)]
    assert np.abs(min(shifts, key=error)).max() <= density
