"""Opens pages in the system's Chromium through Playwright, which then downloads no browser of its own."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_ADVICE = "Install Chromium (on Debian: sudo apt-get install chromium), or name a browser's binary in $CHROMIUM."


def chromium_path():
    """Return the browser's path, installing Debian's package if run as root. With none, skip the test (fail in CI)."""
    if not _installed() and os.geteuid() == 0 and shutil.which("apt-get"):
        apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
        for step in (["update"], ["install", "-y", "--no-install-recommends", "chromium", "fonts-dejavu-core"]):
            environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
            subprocess.run([*apt, *step], env=environment, timeout=900, check=False)
    return _installed() or (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(_ADVICE)


def _installed():
    return os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = chromium_path()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def opened(browser, file, **options):
    """Open a local file offline and yield its page, which must make no request, show no dialog and log no error."""
    with browser.new_context(offline=True, **options) as context:
        page = context.new_page()
        requests, complaints = [], []
        context.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: message.type in ("error", "warning") and complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.goto(file.as_uri())
        yield page
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
    assert complaints == []
