"""Chromium, cut off from all but loopback. Set SCREENSHOTS to a folder to keep each page."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
PAGE_MILLISECONDS = 60_000
expect.set_options(timeout=PAGE_MILLISECONDS)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "These tests need Debian's chromium package."
    with sync_playwright() as playwright:
        nothing_outside = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[nothing_outside])


@pytest.fixture
def page(browser, request):
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    page.set_default_timeout(PAGE_MILLISECONDS)
    # MLflow's chat panel would open by itself, and these parts of it can talk to other servers.
    page.add_init_script("localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] = true")
    page.route(re.compile("/mlflow/(assistant|gateway|ui-telemetry)"), lambda route: route.abort())
    yield page
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=ROOT / folder / f"{request.node.name}.png", full_page=True)
    page.close()
