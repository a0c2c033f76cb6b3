"""Use the viewer's page as a person does, through Playwright."""

from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from playwright.sync_api import expect

expect.set_options(timeout=30_000)

REFUSED = "409 (Conflict)"  # the browser logs each refusal, though the page explains it


@contextmanager
def tab(browser, address, place="", density=1):
    """Fails on any console error, and on any request that does not go to a viewer."""
    with browser.new_context(viewport={"width": 1280, "height": 720}, device_scale_factor=density) as context:
        page = context.new_page()
        faults = []
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(f"{error.message} {error.stack}"))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        page.goto(f"{address}#{place}")
        yield page
        assert [fault for fault in faults if REFUSED not in fault] == []


def place_of(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def wait_for_place(page, text):
    page.wait_for_function("text => `${location.hash}&`.includes(`${text}&`)", arg=text)


def drawn(page):
    expect(page.locator("#map[aria-busy=false] .leaflet-tile-loaded").first).to_be_attached()
    expect(page.locator("#layers")).to_be_visible()


def painted(page):
    expect(page.locator("#legend[aria-busy=false] > *").first).to_be_attached()


def middle_of(page, selector="#map"):
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def open_at(page, slide, x, y, zoom):
    """Go there by the address. Returns a function from level-0 x and y to the screen's."""
    changes = {"slide": slide, "x": x, "y": y, "z": zoom}
    page.evaluate("async (changes) => (await import('./place.js')).go(changes)", changes)
    expect(page.locator("#name")).to_have_text(slide)
    drawn(page)
    left, top = middle_of(page)
    return lambda across, down: (left + (across - x) * 2**zoom, top + (down - y) * 2**zoom)


def add_class(page, name):
    page.fill("#class-name", name)
    page.keyboard.press("Enter")
    expect(page.locator("#marking")).to_contain_text(name)


def choose_class(page, number):
    button = page.locator(".choose").nth(number - 1)
    if button.get_attribute("aria-pressed") != "true":
        button.click()


def expect_counts(page, *counts):
    expect(page.locator(".choose .quiet")).to_have_text(list(map(str, counts)))


def download(page, folder):
    with page.expect_download() as started:
        page.click("#download")
    path = Path(folder, started.value.suggested_filename)
    started.value.save_as(path)
    return path
