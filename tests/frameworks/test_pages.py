"""Examples that import a framework, fenced as `py`. They run here, where the imports are shared."""

import os
import re
from pathlib import Path

import pytest

import headrace as hr

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")

EXAMPLES = {
    page.name: blocks
    for page in sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    if (blocks := re.findall(r"```py\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", EXAMPLES)
def test_a_page_runs(page, tmp_path, monkeypatch):
    code, scope = "\n".join(EXAMPLES[page]), {"__name__": "example"}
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
