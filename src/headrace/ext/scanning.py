"""`scan`: an operator of the user's own, which keeps a named state from one element to the next.

It is a `transform` whose iterator has a state of its own. That state is taken only between two
inputs. A resume from among the outputs of one input takes that step again.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self, TypeVar

from headrace.api.dataset import Dataset
from headrace.data import trees
from headrace.data.blocks import Block, Failure
from headrace.ext import scan_state
from headrace.graph.context.run import Run
from headrace.graph.live import read_live
from headrace.graph.node import Node
from headrace.graph.state import own_state
from headrace.graph.state.cursor import Cursor
from headrace.graph.state.records import Unsavable
from headrace.operators.transform import Elements, Transform
from headrace.support.arguments import function_name, stage_name, type_name
from headrace.support.tags import STAGE, tagged

S = TypeVar("S")
T = TypeVar("T")
U = TypeVar("U")


def scan(
    dataset: Dataset[T],
    step: Callable[[S, T], Iterator[U]],
    state: S,
    *,
    finish: Callable[[S], Iterator[U]] | None = None,
    seed: int | None = None,
) -> Dataset[U]:
    """What the generator `step(state, element)` yields, for each element in order.

    A loader's state holds the fields of `state`, so a resume does not read the epoch again. An
    input that has failed is passed on, for `skip_errors`. An exception of `step` ends the stream.

    Args:
        dataset: The input.
        step: It may change `state`, and must remember nothing elsewhere.
        state: A dataclass instance, of which each epoch gets a copy. Its fields may hold numbers,
            text, bytes, arrays, tensors, and dicts, lists, tuples, sets and deques of them.
        finish: The generator `finish(state)` gives what is left at the end of the input.
        seed: It sets the global random generators for each call.

    >>> from dataclasses import dataclass
    >>> @dataclass
    ... class Record:
    ...     greatest: int = 0
    >>> def rising(state, number):
    ...     if number > state.greatest:
    ...         state.greatest = number
    ...         yield number
    >>> list(hr.ext.scan(hr.source([2, 1, 5, 5, 7]), rising, Record()))
    [2, 5, 7]
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"scan expected a dataset, but got {type_name(dataset)}. Wrap that in hr.source."
        )
    return Dataset(Scan(dataset._node, step, state, finish, seed))


@tagged("ext.scanning.Scan", f"{STAGE} _fn _seed _upstream_stages _fields _initial")
class Scan(Transform):
    def __init__(
        self,
        parent: Node,
        step: Callable[..., Any],
        state: Any,
        finish: Callable[..., Any] | None,
        seed: int | None,
    ) -> None:
        name = stage_name("scan", step)
        if not dataclasses.is_dataclass(state) or isinstance(state, type):
            got = f"the class {state.__name__}" if isinstance(state, type) else type_name(state)
            raise TypeError(
                f"scan expected an instance of a dataclass as its state, but got {got}. Declare "
                "its fields with @dataclass, and pass State()."
            )
        for attribute, value in vars(type(state)).items():
            if isinstance(value, list | set | dict | deque) and not attribute.startswith("__"):
                raise TypeError(
                    f"scan expected all of {type_name(state)} to be fields, but {attribute!r} "
                    f"belongs to the class. Write {attribute}: {type_name(value)} = "
                    f"field(default_factory={type_name(value)})."
                )
        start = partial(_Steps, step, finish, copy.deepcopy(state))
        if isinstance(problem := own_state.saved(start(None)), Unsavable):
            raise TypeError(str(problem))
        super().__init__(parent, start, seed, name=name)
        self._fields = sorted(_fields_of(state))
        self._initial = zlib.crc32(
            scan_state.as_text(_fields_of(state), is_canonical=True).encode()
        )

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"state": self._fields, "initial state": self._initial}

    def iterate(self, split: None, run: Run, cursor: Cursor) -> Iterator[Block]:
        for block in read_live(super().iterate(split, run, cursor), run):
            rows, start = block.rows(), 0
            for at in [at for at, row in enumerate(rows) if type(row) is _Failed]:
                if start < at:
                    yield block.select(slice(start, at))
                yield rows[at].failure.with_keys(block.keys[at : at + 1])
                start = at + 1
            if start < len(rows):
                yield block.select(slice(start, None)) if start else block


class _Failed:
    """Holds the place of an input that has failed, since an iterator that raises is over."""

    __slots__ = ("failure",)

    def __init__(self, failure: Failure) -> None:
        self.failure = failure

    def __deepcopy__(self, _: object) -> Self:
        return self


@tagged("ext.scanning.Steps")
class _Steps:
    def __init__(
        self,
        step: Callable[..., Any],
        finish: Callable[..., Any] | None,
        state: Any,
        elements: Elements | None,
    ) -> None:
        self._step, self._finish, self._elements = step, finish, elements
        self._state = copy.deepcopy(state)
        self._outputs: deque[Any] = deque()
        self._steps, self._has_ended = 0, False
        self.state_name = f"The {type_name(state)} of scan"

    @property
    def is_within_a_step(self) -> bool:
        return bool(self._outputs)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        assert self._elements is not None
        while not self._outputs:
            if self._has_ended:
                raise StopIteration
            self._steps += 1
            try:
                element = next(self._elements)
            except StopIteration:
                self._has_ended = True
                if self._finish is not None:
                    self._take(self._finish)
            except Exception:
                if self._elements.failure is None:
                    raise
                return _Failed(self._elements.failure)
            else:
                self._take(self._step, element)
        return self._outputs.popleft()

    def _take(self, fn: Callable[..., Any], *element: Any) -> None:
        """Each output is taken as it is when yielded, since it may be a part of the state."""
        outputs = fn(self._state, *element)
        if not inspect.isgenerator(outputs):
            raise TypeError(
                f"scan expected {function_name(fn)} to yield its outputs, but it returned "
                f"{type_name(outputs)}. Use yield in place of return."
            )
        self._outputs.extend(map(trees.owned, outputs))

    def state_dict(self) -> dict[str, Any]:
        """The count of steps makes each state new, even where the fields are as they were."""
        fields = scan_state.as_text(_fields_of(self._state))
        return {"steps": self._steps, "has_ended": self._has_ended, "fields": fields}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, self._has_ended = state["steps"], state["has_ended"]
        scan_state.restore(self._state, state["fields"])


def _fields_of(state: Any) -> dict[str, Any]:
    declared = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    return declared | getattr(state, "__dict__", {})
