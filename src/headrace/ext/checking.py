"""`check`: the conformance check, for users' own tests."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from headrace.api.dataset import Dataset, Indexed
from headrace.data import tensors, trees
from headrace.episodes.episode import Episode
from headrace.support.arguments import type_name, whole_number

_RESTORES = 24
_RESTORES_ON_WORKERS = 3
_SHOWN_LETTERS = 200

_IMPURE = (
    "A function's result must not depend on earlier calls, on the time or on random numbers that "
    "have no seed=."
)
_UNSAVED = "Keep all that a step remembers in its state."


def check(dataset: Dataset[Any], *, limit: int = 1000) -> None:
    """Raises `AssertionError` unless the first `limit` elements are the same however they are read.

    It compares the plain loop with a second one, with `len` and `[]` where the dataset has those,
    with loaders of threads and of processes, and with restores from states along the way.

    >>> hr.ext.check(hr.range(50).shuffle().map(lambda number: {"x": np.full(2, number)}).batch(4))
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"check expected a dataset, but got {type_name(dataset)}.")
    limit, dataset = whole_number(limit, "the limit of check", 1), dataset.epoch(0)
    expected = [trees.owned(each) for each in itertools.islice(dataset, limit)]
    if not expected:
        raise AssertionError("check expected a dataset with elements, but it gave none.")

    def compare(way: str, elements: Iterable[Any], start: int = 0, hint: str = _IMPURE) -> None:
        count = start
        for got in itertools.islice(elements, limit - start):
            if count == len(expected):
                raise AssertionError(f"{way} gave more than the plain loop's {count:,}. {hint}")
            _require_same(got, expected[count], f"{way} differs at element {count:,}", hint)
            count += 1
        if count < len(expected):
            raise AssertionError(f"{way} ended after {count:,} of {len(expected):,}. {hint}")

    compare("A second plain loop", dataset)
    if isinstance(dataset, Indexed):
        backwards = [dataset[at] for at in reversed(range(len(expected)))]
        compare("Indexing from the end", reversed(backwards))
    with dataset.prefetch(mode="thread", workers=2) as loader:
        compare('A loader with mode="thread"', loader)

    states: list[str] = []
    with dataset.prefetch(workers=2) as loader:

        def saving() -> Iterable[Any]:
            for element in loader:
                states.append(json.dumps(loader.state_dict()))
                yield element

        compare("A loader of two processes", saving())
    for workers, count in (0, _RESTORES), (2, _RESTORES_ON_WORKERS):
        with dataset.prefetch(workers=workers) as loader:
            for at in np.unique(np.linspace(0, len(states) - 1, count, dtype=int)).tolist():
                loader.load_state_dict(json.loads(states[at]))
                compare(f"A restore after {at + 1:,} elements", loader, at + 1, _UNSAVED)


def _require_same(got: Any, expected: Any, problem: str, hint: str, path: str = "") -> None:
    own, theirs = _parts(got), _parts(expected)
    if type(got) is type(expected):
        if own is not None and theirs is not None and list(own) == list(theirs):
            for name, part in own.items():
                _require_same(part, theirs[name], problem, hint, f"{path}/{name}".lstrip("/"))
            return
        if own is None and theirs is None and _are_equal(got, expected):
            return
    raise AssertionError(
        f"{problem} from the plain loop. As {trees.describe_path(path)}, it has "
        f"{got!r:.{_SHOWN_LETTERS}} in place of {expected!r:.{_SHOWN_LETTERS}}. {hint}"
    )


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Episode):
        return {"meta": value.meta, "steps": list(value)}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        return dict(enumerate(value if isinstance(value, list) else value.flat))
    if (opened := trees.open_fields(value)) is not None:
        return dict(zip(trees.child_names(opened[0], len(opened[1])), opened[1], strict=True))
    has_no_equality = not any(
        "__eq__" in vars(base) for base in type(value).__mro__[:-1]
    ) and not callable(value)
    if not has_no_equality or value is None:
        return None
    state = value.__getstate__()
    return state if isinstance(state, dict) else {"state": state}


def _are_equal(got: Any, expected: Any) -> bool:
    if tensors.is_plain(got):
        return got.dtype == expected.dtype and _are_equal(*map(tensors.as_array, (got, expected)))
    if not hasattr(type(got), "__array__"):
        return bool(got == expected or (got != got and expected != expected))
    got, expected = np.asarray(got), np.asarray(expected)
    same_kind = (got.dtype, got.shape) == (expected.dtype, expected.shape)
    return same_kind and bool(((got == expected) | ((got != got) & (expected != expected))).all())
