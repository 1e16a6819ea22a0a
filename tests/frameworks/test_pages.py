"""Examples that import a framework, fenced as `py`. They run here, where the imports are shared."""

import gc
import os
import re
from pathlib import Path

import pytest

import headrace as hr

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")

DOCS = Path(__file__).parents[2] / "docs"
# The example of scaling.md needs a cluster, so on_ray.py runs it.
PAGES = [
    os.path.relpath(page, DOCS)
    for page in [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]
    if "```py\n" in page.read_text() and page.name != "scaling.md"
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, tmp_path, monkeypatch):
    code = "\n".join(re.findall(r"```py\n(.*?)```", (DOCS / page).read_text(), re.S))
    scope = {"__name__": "example"}
    assert code
    pytest.importorskip("torch")
    for module in re.findall(r"^import (\w+)", code, re.M):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile(code, page, "exec"), scope)
    finally:
        for value in scope.values():
            if isinstance(value, hr.Loader):
                value.close()
        scope.clear()
        gc.collect()  # trainers hold earlier loaders in cycles, and other tests count processes
