"""What is read from bytecode is the same on every version of Python. `make installs` runs each."""

import pytest

from headrace.executors.program.bytecode import names, writes


def compiled(body):
    scope = {}
    exec(f"def function(self, table, key, value):\n    {body}", scope)
    return scope["function"].__code__


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("table[key] = value", "table"),
        ("table[key] = len(value)", "table"),
        ("table[key + value] = value", "table"),
        ("table[key] = key + value", "table"),
        ("table[key] += value", "table"),
        ("table[key:] = value", "table"),
        ("other = table[key] = value", "table"),
        ("self.rows[key] = value", "self.rows"),
        ("self.size = value", "self.size"),
        ("self.size += value", "self.size"),
        ("self.rows.clear()", "self.rows"),
    ],
)
def test_a_write_is_found(body, written):
    assert [".".join(each.path) for each in writes.writes_in(compiled(body))] == [written]


@pytest.mark.parametrize(
    ("body", "field", "expected"),
    [
        ("return 'rate'", "attributes", {"rate"}),
        ("return super().rate", "attributes", {"rate"}),
        ("return hasattr(self, 'file')", "probed_attributes", {"file"}),
        ("if self.file is None: pass", "tested_attributes", {"file"}),
        ("return self.file or key", "tested_attributes", {"file"}),
        ("with self.lock: pass", "tested_attributes", set()),
        ("self.a = None; self.b = value", "filled_attributes", {"b"}),
    ],
)
def test_a_name_is_found(body, field, expected):
    assert set(getattr(names.names_in(compiled(body)), field)) == expected


def test_so_are_the_names_that_a_top_level_probes():
    assert names.names_in(compile("hasattr(os, 'fork')", "", "exec")).probed_attributes == {"fork"}


def test_a_slice_is_an_item():
    assert names.names_in(compiled("table[key:] = value")).assigns_items
