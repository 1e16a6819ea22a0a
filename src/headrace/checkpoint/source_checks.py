"""What a saved state knows of the data in memory that its pipeline reads.

Contents may change between a save and a restore, and folders may move. The same elements in another
order, as `os.listdir` or a set may give them, are another matter: positions would then name other
elements, and the rest of the epoch would repeat some and lose others.
"""

import json
from collections.abc import Iterator

from headrace.graph.interfaces import UserSource, user_sources
from headrace.graph.node import Node
from headrace.graph.orders import is_reordered, orders_of
from headrace.graph.prepass import origins_of
from headrace.graph.state import own_state
from headrace.graph.state.records import Unsavable
from headrace.support.errors import StateError


class Sources:
    def __init__(self, pipeline: Node) -> None:
        nodes = list(_sources_of(pipeline))
        self._orders = [(node, orders_of(node)) for node in nodes]
        self.orders = " ".join(dict.fromkeys(pair for _, pairs in self._orders for pair in pairs))
        held = (node.dataset for node in user_sources(pipeline) if node.output.indexed)
        self._stateful = list(filter(own_state.has_own_state, held))

    def check_orders(self, saved: str) -> None:
        before = saved.split()
        for node, pairs in self._orders if is_reordered(before, self.orders.split()) else ():
            if is_reordered(before, pairs):
                raise StateError(
                    f"Expected {node.name} to have its elements in the order that they had when "
                    "this state was saved, but it has the same ones in another. The rest of the "
                    "epoch would repeat some and lose others. Put them in that order before "
                    "load_state_dict; from now on sort them, as in sorted(os.listdir(folder)), "
                    "and shuffle with shuffle(). To start the next epoch instead, call "
                    'set_epoch(state["epoch"] + 1).'
                )

    def own_states(self) -> str:
        """Of the datasets with `[]` that have one. An iterable's is part of its state."""
        texts = list(map(own_state.saved, self._stateful))
        if unsavable := [text for text in texts if isinstance(text, Unsavable)]:
            raise StateError(str(unsavable[0]))
        return json.dumps(texts) if texts else ""

    def load_own_states(self, saved: str) -> None:
        texts = json.loads(saved or "[]")
        if len(texts) == len(self._stateful):  # or else the datasets have been replaced since
            for dataset, text in zip(self._stateful, texts, strict=True):
                own_state.restore(dataset, text)


def _sources_of(node: Node) -> Iterator[Node]:
    """A cache keeps the order of its input, so the sources behind one count too."""
    for origin in origins_of(node):
        yield from _sources_of(origin)
    if isinstance(node, UserSource):
        yield node
