import gc
import os
import re
import sys
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("NO_GCE_CHECK", "true")
# The tests fill the cores themselves. An idle pool of threads spins, in every script that they run.
for library in ("OMP", "OPENBLAS", "MKL"):
    os.environ.setdefault(f"{library}_NUM_THREADS", "1")

pytest_plugins = ["absent_frameworks", "quick_sample", "warm_start"]
pytest.register_assert_rewrite("support")

from support import EXECUTORS, Machine  # noqa: E402

TESTS = Path(__file__).parent


def pytest_itemcollected(item):
    if item.path.parent == TESTS / "frameworks":
        item.add_marker("framework")


def pytest_collection_finish():
    """A full collection would take half a second over the frameworks' objects, and in forks too."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Indexes go here, and never into the cache of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADRACE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def imported_by(module, among):
    """The names of `module` and of those `among` that it imports, directly or not."""
    names, unread = {module.__name__}, [module]
    while unread:
        text = Path(unread.pop().__file__).read_text()
        new = set(re.findall(r"^(?:from|import) (\w+)", text, re.M)) & among.keys() - names
        names |= new
        unread += [among[name] for name in new]
    return names


@pytest.fixture(scope="module", autouse=True)
def no_unrelated_modules(request):
    """Each loader would take them for the user's program, and spend most of its time on them."""
    ours = {
        name: module
        for name, module in list(sys.modules.items())
        if "." not in name and str(getattr(module, "__file__", "")).startswith(str(TESTS))
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in ours.keys() - imported_by(request.module, ours):
            patch.delitem(sys.modules, name)
        yield


@pytest.fixture
def own_machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "machine", monkeypatch)


@pytest.fixture(params=EXECUTORS)
def executor(request):
    """Arguments of `prefetch` for each way to run a pipeline."""
    return EXECUTORS[request.param]


@pytest.fixture(params=["thread", "process"])
def mode(request):
    return request.param
