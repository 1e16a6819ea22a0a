"""Every operator, on every executor: a loader gives what plain iteration gives, from any state."""

import json
import sys

import pytest
from pipelines import CASES, FILE_CASES, SEEDED_CASES, build
from resuming import check_any_order, check_every_step, digest, states_and_elements
from support import EXECUTORS, SLOW, assert_same, run_script

import headrace as hr

SETTINGS = {
    **EXECUTORS,
    "tight threads": {"mode": "thread", "workers": 2, "size": 1},
    "little memory": {"mode": "thread", "memory": 2000},
}


# Whose states each restores. They go to the loader under test, as processes take long to start.
SAVERS = {"inline": "thread", "thread": "inline", "process": "tight threads"}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("case", [*CASES, *FILE_CASES])
def test_a_loader_gives_what_iteration_gives_from_any_state(case, settings, tmp_path):
    expected = [list(iter(build(case, tmp_path).epoch(epoch))) for epoch in range(2)]
    assert bool(expected[0]) == (case != "empty")
    saver = SAVERS.get(settings)
    states = saver and states_of_epoch_1(build(case, tmp_path), saver, expected[1])
    with build(case, tmp_path).prefetch(**SETTINGS[settings]) as loader:
        for epoch in expected:
            assert_same(list(iter(loader)), epoch)
        if saver:
            # Inline takes every step. The others cost a job each, so only a slow run takes all.
            stride = 1 if settings == "inline" or SLOW else 1 + len(states) // 8
            check_every_step(loader, states, expected[1], stride=stride)


@pytest.mark.parametrize("case", SEEDED_CASES)
def test_a_seed_gives_the_same_draws_on_any_workers_and_from_any_state(case):
    make = SEEDED_CASES[case]
    expected = [list(iter(make().epoch(epoch))) for epoch in range(2)]
    assert repr(expected[0]) != repr(expected[1])
    with make().prefetch(workers=2) as loader:
        assert_same(list(iter(loader)), expected[0])
        loader.set_epoch(1)
        states, elements = states_and_elements(loader)
        assert_same(elements, expected[1])
        check_every_step(loader, states, expected[1], stride=1 if SLOW else 1 + len(states) // 4)
    with make().prefetch(workers=0) as loader:
        check_every_step(loader, states, expected[1])
    with make().prefetch(workers=2, ordered=False) as loader:
        assert sorted(map(repr, loader)) == sorted(map(repr, expected[0]))


def states_of_epoch_1(dataset, settings, expected):
    with dataset.prefetch(**SETTINGS[settings]) as loader:
        loader.set_epoch(1)
        states, elements = states_and_elements(loader)
    assert_same(elements, expected)
    return states


@pytest.mark.parametrize("case", CASES)
def test_indexing_agrees_with_iteration(case):
    dataset = CASES[case]()
    expected = list(iter(dataset))
    assert_same(list(iter(dataset)), expected)
    if isinstance(dataset, hr.Indexed):
        assert len(dataset) == len(expected)
        assert_same([dataset[i] for i in range(len(expected))], expected)
        assert_same(list(dataset[::-1]), expected[::-1])


@pytest.mark.parametrize("case", CASES)
def test_unordered_gives_up_order_only(case):
    dataset = CASES[case]()
    with dataset.prefetch(mode="thread", workers=3, ordered=False) as loader:
        assert sorted(map(repr, loader)) == sorted(map(repr, dataset))


@pytest.mark.parametrize("case", [*CASES, *FILE_CASES])
def test_unordered_states_lose_and_repeat_nothing(case, tmp_path):
    check_any_order(build(case, tmp_path), seed=case)


@pytest.mark.long
def test_every_operator_restores_in_a_new_process(tmp_path):
    states, expected = {}, {}
    for number, case in enumerate([*CASES, *FILE_CASES]):
        (folder := tmp_path / str(number)).mkdir()
        with build(case, folder).prefetch(mode="thread", workers=2) as loader:
            every, elements = states_and_elements(loader)
        middle = len(elements) // 2
        states[case] = every[middle]
        expected[case] = [digest(element) for element in elements[middle:]]
    (tmp_path / "states").write_text(json.dumps(states))
    code = f"""
        import json, pathlib
        sys.path[:0] = {sys.path!r}
        from pipelines import build
        from resuming import digest
        rests = {{}}
        states = json.loads(pathlib.Path("states").read_text())
        for number, (case, state) in enumerate(states.items()):
            with build(case, pathlib.Path.cwd() / str(number)).prefetch(workers=0) as loader:
                loader.load_state_dict(state)
                rests[case] = [digest(element) for element in loader]
        print(json.dumps(rests))
    """
    assert json.loads(run_script(tmp_path, code, may_say=r"skip_errors dropped .*\n")) == expected
