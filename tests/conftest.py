import os
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("NO_GCE_CHECK", "true")

pytest_plugins = ["absent_frameworks"]
pytest.register_assert_rewrite("support")

from support import EXECUTORS, Machine  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Indexes go here, and never into the cache of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADRACE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def no_other_test_modules(request):
    """Each loader would take them for the user's program, and spend most of its time on them."""
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("test_") and module is not request.module:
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
