"""The viewer's page, in real headless Chromium."""

import io
import os
import re
import shutil
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
import slide_files as files
import stores
import torch
from bag_stores import save_model
from conftest import needs
from PIL import Image

from slidewise import viewer
from slidewise.engine import Settings
from slidewise.probes.cohort.dataset import FittedOn
from slidewise.probes.scoring.saved import SavedModel

playwright = needs("playwright.sync_api")
needs("fastapi")
expect = playwright.expect
expect.set_options(timeout=60_000)

OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = "<img src=x onerror=alert(1)> & #é"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    with playwright.sync_playwright() as started:
        yield started.chromium.launch(executable_path=chromium, args=[*OFFLINE, "--disable-gpu"])


@contextmanager
def showing(browser, store, place="", density=1, **options):
    """Fails on any console error, and on any request that does not go to the viewer."""
    screen = {"viewport": {"width": 1100, "height": 700}, "device_scale_factor": density}
    with viewer.serve(store, **options) as address, browser.new_context(**screen) as context:
        page, faults = context.new_page(), []
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
        page.goto(f"{address}#{place}")
        yield page
        assert faults == []


def place_of(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def wait_for_place(page, text):
    expect(page).to_have_url(re.compile(re.escape(text) + "(&|$)"))


def drawn(page):
    expect(page.locator("#map[aria-busy=false] .leaflet-tile-loaded").first).to_be_attached()
    expect(page.locator("#layers")).to_be_visible()


def test_open_zoom_click_follow_and_go_back(browser, embedder, tmp_path):
    for variant, name in enumerate(["a", "b", MARKUP]):
        stores.slide(tmp_path / "slides" / f"{name}.svs", variant)
    stores.put(tmp_path / "slides" / "broken.svs", "no slide")
    store = embedder.embed(tmp_path / "slides", tmp_path / "store").store
    with showing(browser, store) as page:
        expect(page.locator(".row.done")).to_have_count(3)
        assert page.locator(".row").first.inner_text().startswith(MARKUP)
        page.fill("#filter", "NOT supported")
        page.click(".row")
        expect(page.locator("#message")).to_contain_text("This slide failed: its format is not supported")

        page.fill("#filter", "onerror")
        page.keyboard.press("Enter")
        drawn(page)
        assert page.inner_text("#name") == MARKUP and page.locator("main img, #list img").count() == 0

        box = page.locator("#map").bounding_box()
        middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        page.mouse.move(*middle)
        page.mouse.wheel(0, -200)
        expect(page).to_have_url(re.compile("z=0?\\.|z=1"))
        page.get_by_role("button", name="20×").click()
        wait_for_place(page, "z=0")
        assert page.inner_text("#length") == "50 µm" and page.locator("#bar").bounding_box()["width"] == 100

        page.mouse.click(middle[0] - 100, middle[1] + 60)
        wait_for_place(page, "qx=256&qy=512")
        expect(page.locator("#legend")).to_contain_text("Cosine")
        chosen = place_of(page)

        page.select_option("#exclude", "slide")
        wait_for_place(page, "exclude=slide")
        expect(page.locator("#hits a", has_text=MARKUP)).to_have_count(0)
        expect(page.locator("#hits a canvas")).to_have_count(min(24, len(store["a"]) + len(store["b"])))
        page.click("#hits a")
        query = store[MARKUP].features[store[MARKUP].coords.tolist().index([256, 512])]
        cosines = {name: torch.cosine_similarity(*map(torch.tensor, (store[name].features, query))) for name in "ab"}
        best = max(cosines, key=lambda name: cosines[name].max())
        x, y = store[best].coords[cosines[best].argmax()].tolist()
        expect(page.locator("#name")).to_have_text(best)
        assert (place_of(page)["hx"], place_of(page)["hy"]) == (str(x), str(y))
        drawn(page)
        outline = page.locator(".hit-outline").bounding_box()
        centre = outline["x"] + outline["width"] / 2, outline["y"] + outline["height"] / 2
        assert centre == pytest.approx(middle, abs=2)

        page.keyboard.press("n")
        expect(page.locator("#hits a").nth(1)).to_have_attribute("aria-current", "true")
        for _ in range(3):
            page.go_back()
        expect(page.locator("#name")).to_have_text(MARKUP)
        assert place_of(page) == chosen

        (tmp_path / "slides" / "b.svs").unlink()
        page.keyboard.press("Escape")
        page.fill("#filter", "")
        page.locator(".row").nth(2).click()
        expect(page.locator("#notices")).to_contain_text("no longer at")
        page.select_option("#overlay", "components")
        expect(page.locator("#legend")).to_contain_text("Component 3")


@pytest.mark.parametrize(
    ("overlap", "mpp", "zoom", "density"),
    [(0, (0.5, 0.5), -1.3, 1), (96, (0.37, 0.37), -1, 1), (0, (0.25, 0.5), -2, 2)],
)
def test_overlays_and_pixels_lie_where_the_tiles_are(browser, embedder, tmp_path, overlap, mpp, zoom, density):
    """Each point of a screenshot is compared with the slide, and with the class of the tile that should be there."""
    pixels = stores.pixels(0)
    path = files.write_tiff(tmp_path / "a.tif", pixels, mpp, factors=(1, 4))
    store = embedder.embed(path, tmp_path / "store", Settings(tile=192, overlap=overlap)).store
    slide, rng = store["a"], np.random.default_rng(0)
    coords, features = slide.coords, np.array(slide.features)
    size = np.array([slide.attrs["patch_size_level0"], slide.attrs["patch_height_level0"]])
    weights, centre = rng.normal(size=(3, features.shape[1])).astype(np.float32), features.mean(0)
    classes = ((features - centre) @ weights.T).argmax(1)
    tensors = {"centre": torch.tensor(centre), "weights": torch.tensor(100 * weights), "bias": torch.zeros(3)}
    save_model(tmp_path / "run", SavedModel("linear", store.encoders[0], tuple("xyz"), tensors, {}, FittedOn.of(slide)))
    assert len(set(classes)) > 1

    with showing(browser, store, f"slide=a&x=500&y=520&z={zoom}", density, models=[tmp_path / "run"]) as page:

        def screenshot():
            page.wait_for_function(
                "() => [...document.querySelectorAll('.leaflet-tile')].every(t => t.style.opacity == 1)"
            )
            page.evaluate("document.querySelectorAll('.card').forEach(card => card.style.opacity = 0)")
            return np.asarray(Image.open(io.BytesIO(page.locator("#map").screenshot())).convert("RGB"))

        drawn(page)
        plain = screenshot()
        page.fill("#opacity", "1")
        page.select_option("#overlay", "model0")
        expect(page.locator(".swatch")).to_have_count(3)
        painted = screenshot()
        legend = page.locator(".swatch").evaluate_all("all => all.map(swatch => swatch.style.backgroundColor)")
    colours = np.array([re.findall(r"\d+", colour) for colour in legend], int)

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
    under, over = (picture[on_screen[:, 1], on_screen[:, 0]] for picture in (plain, painted))
    assert clear.mean() > 0.8 and (expected < 0).any()
    assert files.difference(over, np.where(expected[:, None] < 0, under, colours[expected]))[clear].max() <= 2

    def error(shift):
        x, y = (points + shift * step).astype(int).T
        return files.difference(under, pixels[y, x]).mean()

    shifts = [np.array((i, j)) for i in range(-4, 5) for j in range(-4, 5)]
    assert np.abs(min(shifts, key=error)).max() <= density
