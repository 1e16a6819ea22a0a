"""The datasets that start from Python objects, or from other datasets."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

import numpy as np

from headrace.api.checks import default_seeds
from headrace.api.checks.default_seeds import DEFAULT_SEED
from headrace.api.dataset import Dataset, Indexed, wrap
from headrace.api.loading.loader import Loader
from headrace.graph.context.shared import Shared
from headrace.graph.node import ENDLESS, Node
from headrace.operators.acting import Actors
from headrace.operators.combining import Concat, Zip
from headrace.operators.mixing.finite import FiniteMix
from headrace.operators.mixing.mix import Mix
from headrace.operators.seeded_stages import SeededItems, SeededStream
from headrace.operators.sources import Arrays, Generate, Items
from headrace.support.arguments import stage_name, type_name, whole_number

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class _Indexable(Protocol[T_co]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T_co: ...


@overload
def source(obj: _Indexable[T], *, seed: int | None = None) -> Indexed[T]: ...
@overload
def source(obj: Iterable[T] | AsyncIterable[T], *, seed: int | None = None) -> Dataset[T]: ...
def source(obj: Any, *, seed: int | None = None) -> Any:
    """An `Indexed` over anything with `len` and `[]`, or a stream over another re-iterable.

    `seed` sets the global generators of `random`, NumPy and torch for each element that is read.

    If `obj` has `__getitems__`, as in torch, that reads several indices in one call. With `seed`,
    it gets one index at a time.

    >>> hr.source(["a", "b", "c"])[1]
    'b'
    """
    kind = type(obj)
    if (kind is list or kind is tuple) and seed is None:
        return Indexed(Items("source", obj))
    if isinstance(obj, Dataset):
        if seed is not None:
            raise TypeError(
                "hr.source got a seed for what is already a Dataset. Give it to the source or the "
                "map that draws random numbers."
            )
        return obj
    if problem := _why_no_source(obj):
        raise TypeError(f"hr.source expected a sequence or a re-iterable, but got {problem}")
    name = f"source({kind.__name__})"
    # torch's IterableDataset inherits a `[]` that only raises.
    iterable_only = any(base.__name__ == "IterableDataset" for base in kind.__mro__)
    indexable = hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and not iterable_only
    if seed is None:
        return wrap(Items(name, obj) if indexable else Generate(name, lambda: obj).of(obj))
    return wrap((SeededItems if indexable else SeededStream.over)(name, obj, seed))


def _why_no_source(obj: object) -> str | None:
    kind = type(obj)
    if isinstance(obj, str | bytes) or hasattr(kind, "__fspath__"):
        return f"one {kind.__name__}. For paths use hr.files(pattern), and for one element [value]."
    if isinstance(obj, Mapping):
        return "a mapping. For a dict of arrays use hr.arrays(obj), and else list(obj.items())."
    if isinstance(obj, set | frozenset):
        return "a set, whose order differs between processes. Use hr.source(sorted(obj))."
    if isinstance(obj, Loader):
        return "a Loader. Use the dataset that it was made from, and call prefetch last."
    is_a_dataset = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    if (isinstance(obj, Iterator) and not is_a_dataset) or hasattr(kind, "__anext__"):
        return (
            f"{kind.__name__}, an iterator, which can be read only once. Pass the function that "
            "makes it to hr.generate, as in hr.generate(lambda: make(...)), or make it a list."
        )
    if hasattr(kind, "iloc"):
        return (
            f"a {kind.__name__}, whose [] goes by label. Use "
            "hr.arrays({name: frame[name] for name in frame}), or hr.arrays(series)."
        )
    if any(hasattr(kind, method) for method in ("__iter__", "__aiter__", "__getitem__")):
        return None
    if isinstance(obj, type):
        return f"the class {obj.__name__}. Pass an object of it: hr.source({obj.__name__}(...))."
    return f"{type_name(obj)}." + (" For a function use hr.generate(fn)." if callable(obj) else "")


def arrays(tree: Any) -> Indexed[Any]:
    """An `Indexed` over the first axis of an array, or of a dict or tuple of arrays.

    Functions get read-only views, and workers share one copy.

    >>> hr.arrays({"x": np.eye(2), "y": np.array([7, 8])})[1]
    {'x': array([0., 1.]), 'y': np.int64(8)}
    """
    return Indexed(Arrays(tree))


def range(start: int, stop: int | None = None, step: int = 1, /) -> Indexed[int]:
    """Python's `range` as an `Indexed`.

    >>> list(hr.range(1, 10, 4))
    [1, 5, 9]
    """
    bounds = (0, start, step) if stop is None else (start, stop, step)
    numbers = builtins.range(*(whole_number(bound, "an argument of hr.range") for bound in bounds))
    if numbers[ENDLESS - 1 :]:
        raise ValueError("hr.range expected fewer than 2**62 numbers. For no end, use repeat().")
    return Indexed(Items("range", numbers))


def generate(
    fn: Callable[[], Iterable[T] | AsyncIterable[T]], *, seed: int | None = None
) -> Dataset[T]:
    """A stream from `fn()`, a generator or async generator function, which is called once a pass.

    What it yields is taken as it is at the `yield`, even if it reuses its buffer. `seed` sets the
    global generators of `random`, NumPy and torch for the call and for each element.

    >>> def count():
    ...     yield from (1, 2, 3)
    >>> list(hr.generate(count))
    [1, 2, 3]
    """
    name = stage_name("hr.generate", fn).removeprefix("hr.")
    if seed is None:
        return Dataset(Generate(name, fn))
    return Dataset(SeededStream(name, fn, seed, "hr.generate"))


@overload
def concat(datasets: Iterable[Indexed[T]]) -> Indexed[T]: ...
@overload
def concat(datasets: Iterable[Dataset[T]]) -> Dataset[T]: ...
def concat(datasets: Iterable[Any]) -> Any:
    """The datasets one after the other; an `Indexed` if all are.

    >>> list(hr.concat([hr.range(2), hr.source(["a"])]))
    [0, 1, 'a']
    """
    nodes = _nodes("hr.concat", datasets)
    default_seeds.refuse_same_draws_in_turn("hr.concat", dict(enumerate(nodes)))
    return wrap(Concat(nodes))


@overload
def zip(
    datasets: Sequence[Indexed[Any]] | Mapping[str, Indexed[Any]], *, strict: bool = ...
) -> Indexed[Any]: ...
@overload
def zip(
    datasets: Sequence[Dataset[Any]] | Mapping[str, Dataset[Any]], *, strict: bool = ...
) -> Dataset[Any]: ...
def zip(datasets: Any, *, strict: bool = True) -> Any:
    """Tuples, or for a dict of datasets dicts, of their elements; an `Indexed` if all are.

    Unequal lengths are an error, unless `strict=False`, which stops at the shortest. Inputs that
    shuffle or draw need their seeds written out: equal to stay aligned, or else different.

    >>> list(hr.zip({"x": hr.range(2), "y": hr.source(["a", "b"])}))
    [{'x': 0, 'y': 'a'}, {'x': 1, 'y': 'b'}]
    """
    inputs = _labelled("hr.zip", datasets)
    default_seeds.refuse_same_draws_side_by_side(inputs)
    names = tuple(datasets) if isinstance(datasets, Mapping) else None
    return wrap(Zip(list(inputs.values()), names, strict))


_Weights = Sequence[float] | Mapping[str, float] | None
_Stop = Literal["first", "all"] | None


@overload
def mix(
    datasets: Sequence[Indexed[T]] | Mapping[str, Indexed[T]],
    weights: _Weights = ...,
    *,
    stop: _Stop = ...,
    seed: int = ...,
) -> Indexed[T]: ...
@overload
def mix(
    datasets: Sequence[Dataset[T]] | Mapping[str, Dataset[T]],
    weights: _Weights = ...,
    *,
    stop: _Stop = ...,
    seed: int = ...,
) -> Dataset[T]: ...
def mix(
    datasets: Any, weights: _Weights = None, *, stop: _Stop = None, seed: int = DEFAULT_SEED
) -> Any:
    """The datasets' elements in proportion to `weights`; an `Indexed` if all are.

    In any prefix, each input's count is within 4 of its share. Without `stop` there is no end: an
    input that ends starts its next epoch. With a dict of datasets, weights and inputs may then
    change when a state is restored, and each input goes on where it was.

    `stop="first"` ends when an input has no element left for its turn. With `stop="all"` the others
    go on without it, until each element has come once.

    Weights count elements, and need not sum to 1. An input of weight 0 is never read.

    >>> mixed = hr.mix({"a": hr.source(["a"]), "b": hr.source(["b"])}, {"a": 3, "b": 1})
    >>> list(mixed.take(100)).count("a")
    75
    >>> sorted(hr.mix([hr.range(3), hr.range(10, 12)], stop="all"))
    [0, 1, 2, 10, 11]
    """
    inputs, named = _labelled("hr.mix", datasets), isinstance(datasets, Mapping)
    default_seeds.refuse_same_draws_in_turn("hr.mix", inputs)

    def make(seed: int) -> Mix | FiniteMix:
        if stop is None:
            return Mix(inputs, weights, seed, named=named)
        return FiniteMix(inputs, weights, seed, stop, named=named)

    return wrap(default_seeds.with_seed(seed, make))


def _labelled(caller: str, datasets: Any) -> dict[Any, Node]:
    """By name for a dict of datasets, and else by number."""
    if isinstance(datasets, Mapping):
        return dict(builtins.zip(datasets, _nodes(caller, datasets.values()), strict=True))
    return dict(enumerate(_nodes(caller, datasets)))


def _nodes(caller: str, datasets: Iterable[Any]) -> list[Node]:
    if isinstance(datasets, Dataset | Loader) or not isinstance(datasets, Iterable):
        raise TypeError(
            f"{caller} expected a list of datasets, but got one {type_name(datasets)}. "
            f"Write {caller}([first, second])."
        )
    nodes = []
    for number, dataset in enumerate(datasets):
        if not isinstance(dataset, Dataset):
            fix = "Call prefetch last." if isinstance(dataset, Loader) else "Wrap it in hr.source."
            raise TypeError(
                f"{caller} expected datasets, but input {number} is {type_name(dataset)}. {fix}"
            )
        nodes.append(dataset._node)
    if not nodes:
        raise ValueError(f"{caller} expected at least one dataset, but got none.")
    return nodes


def actors(
    fn: Callable[[int, np.random.Generator], Iterable[T] | AsyncIterable[T]],
    count: int,
    *,
    policy: Shared[Any] | None = None,
    lag: int | None = None,
    seed: int = 0,
) -> Dataset[T]:
    """The elements of `count` generators `fn(index, rng)`, which run side by side on the workers.

    The stream is live, and is never replayed. After a restore, a new epoch or a worker's death,
    each actor starts again with an `rng` that it has not had. Each has its own global generators.

    With `lag=k`, each actor makes one element for each version of `policy`, at most `k` ahead of
    the trainer. They come in order of version, and then of actor. So `lag=0` is on-policy. With
    `lag=None` the actors run free, and their elements come as they are made.

    >>> policy = hr.Shared(0)
    >>> def actor(index, rng):
    ...     while True:
    ...         yield policy.get() + index
    >>> with hr.actors(actor, 2, policy=policy, lag=0).batch(2).take(3).prefetch() as loader:
    ...     for batch in loader:
    ...         print(batch)
    ...         policy.set(policy.get() + 10)
    [0 1]
    [10 11]
    [20 21]
    """
    return Dataset(Actors(fn, count, policy, lag, seed))
