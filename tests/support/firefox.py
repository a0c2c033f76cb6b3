"""Take the viewer's main path in Firefox, and fail at the first step that does not work: firefox.py STORE FOLDER

Playwright needs commands that Firefox ESR lacks, so it is driven by Mozilla's own Marionette. The store needs the
slide a, of the patient P1, and others. FOLDER gets the journal, the downloaded table and a screenshot.
"""

import shutil
import sys
from pathlib import Path

from marionette_driver import By, Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from slidewise import viewer

# Marionette itself switches off updates, telemetry, remote settings, safe browsing and the checks for a connection.
OFFLINE = {
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "browser.topsites.contile.enabled": False,
    "dom.push.connection.enabled": False,
    "extensions.blocklist.enabled": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
}
RECORD_ERRORS = """window.errors = [];
  for (const type of ['error', 'unhandledrejection', 'securitypolicyviolation'])
    window.addEventListener(type, (event) => window.errors.push(`${type} ${event.message ?? event.reason}`));"""


def main_path(firefox, address, folder):
    def run(script, *arguments):
        return firefox.execute_script(script, arguments, sandbox=None)

    def until(what, condition):
        Wait(firefox, timeout=30, interval=0.05).until(lambda _: condition(), message=what)

    def expect_count(selector, count):
        until(selector, lambda: run("return document.querySelectorAll(arguments[0]).length", selector) == count)

    def expect_text(selector, text):
        until(text, lambda: text in run("return document.querySelector(arguments[0]).textContent", selector))

    def find(selector):
        return firefox.find_element(By.CSS_SELECTOR, selector)

    def click_slide(right, down):
        mouse = firefox.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.pointer_move(right, down, origin=find("#map")).click().perform()

    def press(keys):
        firefox.actions.sequence("key", "keyboard").send_keys(keys).perform()

    firefox.navigate(address)
    run(RECORD_ERRORS)
    find("#filter").send_keys("P1")
    expect_count(".row.done", 1)
    find(".row").click()
    expect_count("#map[aria-busy=false]", 1)
    expect_count("#layers:not([hidden])", 1)
    assert firefox.title == "a · Slidewise"

    click_slide(-60, 60)
    expect_text("#legend", "Cosine")
    expect_count("#hits canvas", 24)
    assert "qx=256&qy=512" in firefox.get_url()
    for number, name in enumerate(["cortex", "edge"]):
        find("#class-name").send_keys(name + Keys.ENTER)
        expect_text("#marking", name)
        click_slide(120 * number - 60, 60 - 120 * number)
        expect_count(".label-dot", number + 1)
    expect_text("#legend", "Learnt from 2 examples")

    find("#exclude option[value=patient]").click()
    press("N")
    expect_count("#hits a[aria-current=true]", 1)
    assert "slide=a&" not in firefox.get_url()
    press("1u")
    expect_text("#legend", "Learnt from 3 examples")
    expect_count("#unsure-tiles canvas", 12)
    find("#order option[value=edge]").click()
    expect_count(".share", 1)
    find("#download").click()
    table = folder / "clicked-labels.csv"
    until("the download", lambda: table.exists() and table.read_text("utf-8-sig").count("cortex") == 2)
    (folder / "firefox.png").write_bytes(firefox.screenshot(format="binary", full=False))
    assert run("return window.errors") == []

    firefox.refresh()
    expect_text("#legend", "Learnt from 3 examples")


if __name__ == "__main__":
    store, folder = map(Path, sys.argv[1:])
    downloads = {"browser.download.folderList": 2, "browser.download.dir": str(folder)}
    files = {"workspace": str(folder), "gecko_log": str(folder)}
    with viewer.serve(store, journal=folder / "labels.jsonl") as address:
        firefox = Marionette(bin=shutil.which("firefox-esr"), headless=True, prefs=OFFLINE | downloads, **files)
        try:
            firefox.start_session()
            firefox.set_window_rect(width=1280, height=800)
            main_path(firefox, address, folder)
        finally:
            firefox.cleanup()
