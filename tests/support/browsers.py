"""Real browsers, with their background networking off."""

import os
import shutil
from contextlib import contextmanager

import pytest
from conftest import needs

OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def require(program):
    """The program's path, or skip; CI installs them all, so there it fails."""
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program} on PATH")
    return shutil.which(program)


@contextmanager
def chromium():
    path = require("chromium")
    with needs("playwright.sync_api").sync_playwright() as started:
        yield started.chromium.launch(executable_path=path, args=[*OFFLINE, "--disable-gpu"])
