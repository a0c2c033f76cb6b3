"""Use the viewer's page as a person does. As a script, it takes the main path in Firefox: browsing.py STORE FOLDER"""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from playwright.sync_api import expect, sync_playwright

from slidewise import viewer

expect.set_options(timeout=30_000)

CHROMIUM_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
# Playwright itself switches off updates, telemetry, safe browsing and the check for a connection.
FIREFOX_OFFLINE = {
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "browser.topsites.contile.enabled": False,
    "dom.push.connection.enabled": False,
    "extensions.blocklist.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
}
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


def main_path(page, folder):
    """Open a slide, search, follow a hit, teach two classes, rank, download and reload. It needs the slides a and b."""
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
    page.locator("#hits .chip").first.click()
    expect_counts(page, 2, 1)
    expect(page.locator("#legend")).to_contain_text("Learnt from 3 examples")
    page.click("#unsure-tab")
    expect(page.locator("#unsure-tiles canvas")).to_have_count(12)
    page.select_option("#order", "edge")
    expect(page.locator(".share")).to_have_count(3)
    assert download(page, folder).read_text("utf-8-sig").count("cortex") == 2
    page.reload()
    expect_counts(page, 2, 1)
    expect(page.locator("#legend")).to_contain_text("Learnt from 3 examples")


if __name__ == "__main__":
    store, folder = sys.argv[1:]
    with viewer.serve(store, journal=Path(folder, "labels.jsonl")) as address, sync_playwright() as playwright:
        options = {"executable_path": shutil.which("firefox-esr"), "firefox_user_prefs": FIREFOX_OFFLINE}
        with tab(playwright.firefox.launch(channel="moz-firefox", **options), address) as page:
            main_path(page, folder)
            page.screenshot(path=Path(folder, "firefox.png"))
