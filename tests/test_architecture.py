"""docs/architecture.md: its layers are the checked ones, and its modules keep the guarantees."""

import importlib
import itertools
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from resuming import check_every_step, states_and_elements
from support import assert_same, full_text, load, until_error

import headrace as hr
from headrace.api.dataset import wrap

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/architecture.md").read_text()


def test_the_table_has_the_layers_that_are_checked():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    paths = re.findall(r"^\| (`.*?) \|", PAGE.partition("## Where")[2].partition("\n## ")[0], re.M)
    listed = re.findall(r"`(\w+)(?:/|\.py)`", " ".join(paths))
    assert listed == contracts["contracts"][0]["layers"]


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """The page's format and operators, imported as modules of their own."""
    monkeypatch.syspath_prepend(tmp_path)
    modules = {}
    for code, name in re.findall(r'```python\n("""`(\w+)`.*?)```', PAGE, re.S):
        (tmp_path / f"new_{name}.py").write_text(code)
        importlib.invalidate_caches()
        modules[name] = importlib.import_module(f"new_{name}")
    yield modules
    for module in modules.values():
        del sys.modules[module.__name__]


@pytest.fixture
def pipeline(modules, tmp_path):
    np.arange(600, dtype="<u2").tofile(tmp_path / "a.bin")
    np.arange(600, 620, dtype="<u2").tofile(tmp_path / "b.bin")

    def make(length=2, names=("tokens",)):
        rows = modules["tokens"].tokens(tmp_path / "*.bin", length)
        return wrap(modules["keep"].Keep(rows._node, names))

    return make


def test_the_stateful_operator_resumes_at_every_step(modules, executor):
    noisy = hr.range(200).filter(lambda x: x % 3).map(lambda x: x * 7 % 40 + x + 0 // (x % 50))
    expected = list(dict.fromkeys(itertools.accumulate(noisy.skip_errors(9), max)))
    dataset = wrap(modules["rising"].Rising(noisy._node)).skip_errors(9)
    with dataset.prefetch(**executor) as loader:
        states, elements = states_and_elements(loader)
        assert elements == expected
        check_every_step(loader, states, expected)


def test_they_give_the_same_on_every_executor(pipeline, executor):
    expected = [{"tokens": row} for row in np.arange(620, dtype="<u2").reshape(-1, 2)]
    assert_same(load(pipeline(), **executor), expected)


@pytest.mark.parametrize("buffer", [None, 16])
def test_they_shuffle_and_resume(pipeline, buffer):
    batches = pipeline().shuffle(buffer=buffer).batch(100)
    with batches.prefetch(mode="thread") as loader:
        states, elements = states_and_elements(loader)
    values = np.concatenate([batch["tokens"] for batch in elements]).ravel().tolist()
    assert values != sorted(values) == list(range(620))
    for taken, state in enumerate(states[: len(elements)]):
        with batches.prefetch(workers=0) as loader:
            loader.load_state_dict(state)
            assert_same(list(loader), elements[taken:])
    with pytest.raises(hr.StateError, match="keep"):
        other = pipeline(names=()).shuffle(buffer=buffer).batch(100)
        other.prefetch(workers=0).load_state_dict(states[1])


def test_their_errors_have_a_place(pipeline):
    with pytest.raises(hr.DataError, match=r"b\.bin, byte offset 36"):
        len(pipeline(length=3))
    _, error = until_error(pipeline(names=["label"]))
    assert "in stage keep, on element 0" in full_text(error)


def rising_with(old, new, rows):
    """The page's stateful operator over `rows`, with one slip in its code."""
    [code] = re.findall(r'```python\n("""`rising`.*?)```', PAGE, re.S)
    assert old in code
    names = {}
    exec(code.replace(old, new), names)
    return wrap(names["Rising"](rows._node))


def state_after_three(dataset):
    with dataset.prefetch(workers=0) as loader:
        list(itertools.islice(loader, 3))
        return loader.state_dict()


def test_an_operator_that_tracks_no_state_is_not_resumed():
    dataset = rising_with("cursor.track(marks.as_states)", "", hr.range(9))
    with dataset.prefetch(workers=0) as loader:
        loader.load_state_dict(state_after_three(dataset))
        with pytest.raises(hr.StateError, match=r"stage rising after 3 .* cursor\.track"):
            list(loader)


def test_a_state_that_could_change_later_is_not_saved():
    dataset = rising_with("state_at(read), greatest)", "state_at(read), [greatest])", hr.range(9))
    with pytest.raises(hr.StateError, match=r"got \[2\] of type list"):
        state_after_three(dataset)


def test_a_mix_cannot_change_before_a_holder_that_does_not_tell_how_far_it_has_read():
    def dataset(weight):
        mixed = hr.mix({"a": hr.range(99), "b": hr.range(99)}, [1, weight])
        return rising_with("Traits(Role.FILTER)", "Traits(reads_again=True)", mixed)

    with pytest.raises(hr.StateError, match="past rising"):
        dataset(2).prefetch(workers=0).load_state_dict(state_after_three(dataset(1)))


def test_a_cache_follows_the_input_of_a_stage_whose_tag_leaves_that_out(tmp_path):
    for numbers in ([1, 2], [3, 4]):
        dataset = rising_with('Rising", STAGE', 'Rising", "name"', hr.source(numbers))
        assert list(dataset.cache(tmp_path)) == numbers
