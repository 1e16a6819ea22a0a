"""In the trainer: finds the random generators that several workers would draw from.

One that only a single generator function or the serial stages use is left alone, and so draws as in
the plain loop. Each other gets a salt, from which `branching.py` derives the workers' streams.
"""

from collections import Counter, OrderedDict
from typing import Any

from headrace.executors.program.manifest import DrawnBy, Key, reachable
from headrace.executors.program.objects import generators
from headrace.executors.program.records.recording import Recording

MOST_REMEMBERED_GENERATORS = 1024

_loaders_given: OrderedDict[int, tuple[Any, int]] = OrderedDict()
"""How many loaders each generator has gone to, so that the next does not draw the same again."""


class StreamAssigner:
    def __init__(self) -> None:
        self._salts: dict[Key, int] = {}

    def assign(
        self,
        objects: dict[Key, Any],
        graph: dict[Key, set[Key]],
        recording: Recording,
        roots: list[Key],
        run_alone: set[Key],
    ) -> dict[Key, tuple[DrawnBy, int]]:
        """The generators among `objects` that workers must branch, each with its salt.

        `graph` leads from each key to those that it holds or names.
        """
        keys = [key for key, value in objects.items() if generators.is_generator(value)]
        self._salts = {key: self._salts[key] for key in keys if key in self._salts}
        if not keys:
            return {}
        reached = {root: reachable([root], graph) for root in roots}
        beside_elements = reachable(roots, graph | {key: set() for key in recording.elements})
        holders = Counter(key for record in recording.records.values() for key in record.holds)
        found = {}
        for key in keys:
            if key not in self._salts:
                self._salts[key] = _count_a_loader(objects[key])
            users = [root for root in roots if key in reached[root]]
            if len(users) != 1 or users[0] not in run_alone:
                of_one = bool(users) and key not in beside_elements and holders[key] == 1
                found[key] = DrawnBy.ONE_ELEMENT if of_one else DrawnBy.WORKERS, self._salts[key]
        return found


def _count_a_loader(generator: Any) -> int:
    _, count = _loaders_given.pop(id(generator), (generator, -1))
    _loaders_given[id(generator)] = generator, count + 1
    if len(_loaders_given) > MOST_REMEMBERED_GENERATORS:
        _loaders_given.popitem(last=False)
    return count + 1
