"""Checks of saved states that the conformance and the property tests share."""

import contextlib
import itertools
import json
import random
import re
import time

from support import SLOW, assert_same

from headrace.worker.loop import Worker


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def digest(element):
    """Enough of an element to tell it from its neighbours in another process."""
    return re.sub(r"0x[0-9a-f]+", "", repr(element))[:500]


def states_and_elements(loader, most=None):
    """The states before the first element and after each."""
    states, elements = [saved(loader)], []
    for element in itertools.islice(loader, most):
        elements.append(element)
        states.append(saved(loader))
    return states, elements


def check_every_step(loader, states, expected, label="output", stride=1):
    """Each state gives the next few elements. Now and then, a state saved after that gives all."""
    for step, state in list(enumerate(states))[::stride]:
        loader.load_state_dict(state)
        assert saved(loader) == state
        later, elements = states_and_elements(loader, 3)
        assert_same(elements, expected[step : step + 3], f"{label} from {step}")
        if step % (1 + len(states) // 8) == 0:
            loader.load_state_dict(later[-1])
            assert_same(list(iter(loader)), expected[step + 3 :], f"{label} again from {step}")


@contextlib.contextmanager
def uneven_workers(rng):
    """Worker threads dawdle at random, so that even quick elements overtake each other."""
    take_step = Worker._take_step

    def dawdling(*arguments):
        time.sleep(rng.choice([0, 0, 0, 0.002]))
        take_step(*arguments)

    Worker._take_step = dawdling
    try:
        yield
    finally:
        Worker._take_step = take_step


def check_any_order(dataset, seed, label=""):
    """An epoch in short stretches, each on another kind of loader, gives each element once."""
    rng = random.Random(seed)
    expected = sorted(map(repr, dataset))
    kinds = [
        {"workers": 3, "ordered": False},
        {"workers": 4, "ordered": False, "size": 8},
        {"workers": 2},
        {"workers": 0},
    ]
    with contextlib.ExitStack() as stack, uneven_workers(rng):
        loaders = [stack.enter_context(dataset.prefetch(mode="thread", **kind)) for kind in kinds]
        for _ in range(5 if SLOW else 1):
            state, taken = None, []
            while len(taken) <= len(expected):
                [loader] = rng.choices(loaders, [3, 3, 1, 1])
                loader.load_state_dict(state or saved(dataset.prefetch(workers=0)))
                count = rng.randint(1, 2 + len(expected) // 4)
                stretch = list(itertools.islice(loader, count))
                state = saved(loader)
                taken += stretch
                if len(stretch) < count:
                    break
            assert sorted(map(repr, taken)) == expected, label
