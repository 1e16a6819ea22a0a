"""A pytest plugin for `--quick`, which runs a few cases of nearly every test.

It leaves out the tests marked `framework` or `long`. The cases are chosen by a hash of their names,
so that they are the same in each run, and spread over a test's parameters.
"""

import collections
import math
import zlib

ONE_CASE_IN = 16


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a few cases of nearly every test")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    cases_by_test = collections.defaultdict(list)
    for item in items:
        if not {"framework", "long"} & {marker.name for marker in item.iter_markers()}:
            cases_by_test[item.nodeid.partition("[")[0]].append(item)
    chosen = set()
    for cases in cases_by_test.values():
        cases.sort(key=lambda item: zlib.crc32(item.name.encode()))
        chosen.update(cases[: math.ceil(len(cases) / ONE_CASE_IN)])
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
