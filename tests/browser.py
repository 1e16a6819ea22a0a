"""Opens a page in headless Chromium, which looks up no host."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

CHROMIUM = os.environ.get("HEADRACE_CHROMIUM") or next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)

needs_chromium = pytest.mark.skipif(
    not CHROMIUM, reason="no Chromium: install Debian's chromium, or set HEADRACE_CHROMIUM"
)

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-first-run",
    "--virtual-time-budget=20000",
    "--allow-file-access-from-files",
    *["--no-sandbox"] * (os.geteuid() == 0),
]


def evaluate(page, function, widths):
    """What a JavaScript `function(document, window)` returns, with the page at each width.

    It may be async. Timers run on a virtual clock, so it does not really wait for them.
    """
    frames = "".join(f'<iframe src="{page.name}" width="{width}"></iframe>' for width in widths)
    harness = page.with_name("harness.html")
    harness.write_text(
        f"<!doctype html><meta charset='utf-8'>{frames}<pre></pre><script>onload = async () => {{"
        "document.querySelector('pre').textContent = JSON.stringify(await Promise.all("
        "[...document.querySelectorAll('iframe')].map("
        f"async frame => ({function})(frame.contentDocument, frame.contentWindow)))"
        ".catch(error => ({failure: error.stack}))) }</script>"
    )
    profile = f"--user-data-dir={page.with_name('profile')}"
    command = [CHROMIUM, *_FLAGS, profile, "--dump-dom", harness.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=90)
    found = re.search(r"<pre>(.+?)</pre>", done.stdout, re.S)
    assert found, done.stderr
    results = json.loads(html.unescape(found[1]))
    assert isinstance(results, list), results["failure"]
    return results
