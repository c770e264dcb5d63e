"""Real Chromium for tests of the HTML pages that the project writes."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

# Without these Chromium calls its maker's servers as it starts.
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@dataclass
class Visit:
    """A Playwright page, and all that a self-contained, well-escaped page must never cause."""

    page: object
    problems: list[str] = field(default_factory=list)


@contextmanager
def open_in_browser(html: Path, width=1280, height=900, color_scheme="light"):
    """Open a file in headless Chromium, or skip the test where there is none.

    Script errors, console errors, dialogs and requests for anything but the file itself are
    collected in `problems`; the requests are refused.
    """
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    sync_api = pytest.importorskip("playwright.sync_api")
    url = html.resolve().as_uri()

    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        page = browser.new_page(viewport={"width": width, "height": height}, color_scheme=color_scheme)
        visit = Visit(page)

        def on_request(route):
            if route.request.url == url:
                route.continue_()
            else:
                visit.problems.append(f"request: {route.request.url}")
                route.abort()

        def on_dialog(dialog):
            visit.problems.append(f"dialog: {dialog.message}")
            dialog.dismiss()

        def on_console(message):
            if message.type == "error":
                visit.problems.append(f"console: {message.text}")

        page.route("**/*", on_request)
        page.on("dialog", on_dialog)
        page.on("console", on_console)
        page.on("pageerror", lambda error: visit.problems.append(f"script: {error}"))
        page.goto(url)
        try:
            yield visit
        finally:
            browser.close()
