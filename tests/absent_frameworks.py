"""A pytest plugin that skips the tests that need a framework which is not installed.

Many tests import one in a script or a worker, where `pytest.importorskip` cannot reach. So this
goes by the failure's text. With the `dev` extra nothing is absent, and the plugin does nothing.
"""

import importlib.util
import re

import pytest

# What the `dev` extra has and the `test` extra lacks.
FRAMEWORKS = """
    accelerate datasets grain jax jupyter_client keras lightning ml_dtypes moto mypy ray s3fs
    tensorflow tensorflow_datasets torch transformers webdataset
""".split()  # noqa: SIM905
ABSENT = {name for name in FRAMEWORKS if importlib.util.find_spec(name) is None}

# The words of Python, and of `headrace.support.extras`.
MISSING = re.compile(r"No module named '?(\w+)|needs (\w+), which is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and ABSENT:
        text = f"{call.excinfo.value}\n{report.longreprtext}".replace("\\'", "'")
        if needed := ABSENT & {"".join(groups) for groups in MISSING.findall(text)}:
            report.outcome = "skipped"
            report.longrepr = str(item.path), item.location[1] + 1, f"needs {min(needed)}"
    return report
