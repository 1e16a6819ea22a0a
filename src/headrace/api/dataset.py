"""The fluent `Dataset` and `Indexed`: signatures and docstrings. The logic is in `operators`."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload

import numpy as np
import numpy.typing as npt

from headrace.api import plain
from headrace.api.checks.default_seeds import DEFAULT_SEED, with_seed
from headrace.api.checks.held_out import kept_apart, taken_apart
from headrace.api.loading.loader import Loader
from headrace.api.loading.options import PrefetchOptions
from headrace.cache.memory import Cache
from headrace.graph.access import RandomAccess
from headrace.graph.node import Node, Recipe
from headrace.graph.traits import look_at_sources
from headrace.operators import (
    acting,
    batching,
    expand,
    filtering,
    mapping,
    repeating,
    seeded_stages,
    selecting,
    sharding,
    take_while,
    transform,
    windowing,
)
from headrace.operators.calls.policy import RetryOn
from headrace.operators.packing import bucket, pack
from headrace.operators.shuffling import high_water, permutation, sampling, splitting
from headrace.support.arguments import type_name, whole_number
from headrace.support.tags import tagged

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


def wrap(node: Node) -> Dataset[Any]:
    """The dataset over `node`: an `Indexed` if the node allows."""
    return Indexed(node) if node.output.indexed else Dataset(node)


def _expansion(
    operator: str, parent: Node, fn: Any, cycle: int | None, run: int, seed: int | None
) -> Node:
    if seed is None:
        return expand.ExpandByFunction(operator, parent, fn, cycle, run)
    return seeded_stages.SeededExpand(operator, parent, fn, cycle, run, seed)


@tagged("dataset.Dataset")
class Dataset(Recipe, Generic[T_co]):
    """An immutable recipe for a stream of elements. Building one reads nothing and starts nothing.

    Iterating it runs epoch 0 in the caller; `prefetch` runs it ahead of the caller. Sources
    such as `hr.source` make one. Only an `Indexed` has `len()` and `[]`; `cache` makes one
    of any finite stream.

    >>> odd = hr.range(6).filter(lambda x: x % 2)
    >>> odd, list(odd)
    (<Dataset range -> filter(<lambda>)>, [1, 3, 5])
    """

    __slots__ = ()

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError(
                f"A dataset is made by a source, but hr.{type(self).__name__} was called with "
                f"{type_name(node)}. Write hr.source(data), or hr.arrays(data) for arrays."
            )
        self._node = acting.Afresh(node) if node.output.live and node.traits.reads_again else node

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            raise TypeError(
                f"{cls.__name__} derives from a Headrace dataset, which is not a base class. Give "
                f"a plain class __len__ and __getitem__, and write hr.source({cls.__name__}(...))."
            )
        super().__init_subclass__()

    def __iter__(self) -> Iterator[T_co]:
        return plain.elements(self._node)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {plain.outline(self._node)}>"

    if not TYPE_CHECKING:  # Type checkers should still report unknown attributes.

        def __getattr__(self, name: str) -> Any:
            belongs_to_loader = not name.startswith("_") and hasattr(Loader, name)
            fix = " A Loader has, so call prefetch() first." if belongs_to_loader else ""
            message = f"{type(self).__name__!r} object has no attribute {name!r}.{fix}"
            raise AttributeError(message, name=name, obj=self)

    @overload
    def map(
        self,
        fn: Callable[[T_co], Awaitable[U]],
        *,
        batched: Literal[False] = ...,
        concurrency: int = ...,
        retries: int = ...,
        retry_on: RetryOn | None = ...,
        rate: float | None = ...,
        timeout: float | None = ...,
    ) -> Dataset[U]: ...
    @overload
    def map(
        self,
        fn: Callable[[T_co], U],
        *,
        batched: Literal[False] = ...,
        concurrency: int = ...,
        retries: int = ...,
        retry_on: RetryOn | None = ...,
        rate: float | None = ...,
        seed: int | None = ...,
    ) -> Dataset[U]: ...
    @overload
    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        batched: bool,
        concurrency: int = ...,
        retries: int = ...,
        retry_on: RetryOn | None = ...,
        rate: float | None = ...,
        timeout: float | None = ...,
        seed: int | None = ...,
    ) -> Dataset[Any]: ...
    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        batched: bool = False,
        concurrency: int = 1,
        retries: int = 0,
        retry_on: RetryOn | None = None,
        rate: float | None = None,
        timeout: float | None = None,
        seed: int | None = None,
    ) -> Any:
        """`fn(element)` for each element. `fn` may be async.

        `batched`: `fn` takes and returns any number of stacked, independent rows. `concurrency`:
        calls in flight over all workers, for I/O. `retries`: further tries after an exception,
        with a pause that doubles. An HTTP error's `Retry-After` holds all calls, and a 4xx other
        than 408 and 429 is final. `retry_on(error)` decides instead: false, true, or the seconds to
        hold all calls for. `rate`: the most calls a second over all workers, retries included.
        `timeout`: seconds for each try of an async `fn`. `seed`: sets the global generators of
        `random`, NumPy and torch for each element.

        >>> list(hr.range(3).map(lambda x: 10 * x))
        [0, 10, 20]
        """
        calls: dict[str, Any] = {"concurrency": concurrency, "retries": retries, "timeout": timeout}
        calls |= {"retry_on": retry_on, "rate": rate}
        if seed is None:
            return wrap(mapping.Map(self._node, fn, batched=batched, **calls))
        return wrap(seeded_stages.SeededMap(self._node, fn, seed, batched=batched, **calls))

    def random_map(
        self, fn: Callable[[T_co, np.random.Generator], U], seed: int = DEFAULT_SEED
    ) -> Dataset[U]:
        """`fn(element, rng)`, with an `rng` that is valid during the call.

        Its numbers depend on the seed, the epoch and the element, and never on the workers.

        >>> noisy = hr.range(3).random_map(lambda x, rng: x + rng.normal())
        >>> list(noisy) == list(noisy), list(noisy) == list(noisy.epoch(1))
        (True, False)
        """
        return wrap(with_seed(seed, lambda s: mapping.RandomMap(self._node, fn, s)))

    @overload
    def filter(
        self,
        fn: Callable[[T_co], object],
        *,
        batched: bool = ...,
        indexed: Literal[True],
        seed: int | None = ...,
    ) -> Indexed[T_co]: ...
    @overload
    def filter(
        self,
        fn: Callable[[T_co], object],
        *,
        batched: bool = ...,
        indexed: bool = ...,
        seed: int | None = ...,
    ) -> Dataset[T_co]: ...
    def filter(
        self,
        fn: Callable[[T_co], object],
        *,
        batched: bool = False,
        indexed: bool = False,
        seed: int | None = None,
    ) -> Dataset[T_co]:
        """The elements for which `fn` is true.

        `batched`: `fn` takes stacked rows and returns a mask. `indexed`: `fn` is evaluated once for
        all elements, at first need, so that an `Indexed` stays one. `seed`: as for `map`.

        >>> list(hr.range(5).filter(lambda x: x % 2))
        [1, 3]
        """
        if seed is None:
            stage = filtering.IndexedFilter if indexed else filtering.Filter
            return wrap(stage(self._node, fn, batched=batched))
        seeded = seeded_stages.SeededIndexedFilter if indexed else seeded_stages.SeededFilter
        return wrap(seeded(self._node, fn, seed, batched=batched))

    def interleave(
        self,
        fn: Callable[[T_co], Iterable[U] | AsyncIterable[U]],
        cycle: int | None = None,
        run: int = 1,
        *,
        seed: int | None = None,
    ) -> Dataset[U]:
        """`run` elements in turn from each of `cycle` open `fn(element)`, in tf.data's order.

        `fn` returns any iterable or dataset. `cycle=None` opens all, of at most 256. `seed` is
        as for `flat_map`.

        >>> list(hr.source(["abc", "x"]).interleave(list))
        ['a', 'x', 'b', 'c']
        """
        return Dataset(_expansion("interleave", self._node, fn, cycle, run, seed))

    def flat_map(
        self, fn: Callable[[T_co], Iterable[U] | AsyncIterable[U]], *, seed: int | None = None
    ) -> Dataset[U]:
        """The elements of each `fn(element)`, one after the other.

        `seed` sets the global generators for each call, and for each step of what it returns.

        >>> list(hr.range(4).flat_map(range))
        [0, 0, 1, 0, 1, 2]
        """
        return Dataset(_expansion("flat_map", self._node, fn, 1, 1, seed))

    def shuffle(
        self, seed: int = DEFAULT_SEED, *, buffer: int | str | None = None
    ) -> Dataset[T_co]:
        """The elements in a random order, which is new in each epoch.

        Without `buffer` this is a full permutation that takes no memory, and needs an `Indexed`.
        With `buffer` (elements, or bytes as "8GB") reads stay sequential: files are permuted, and
        elements shuffled within the buffer.

        A buffer in bytes counts each element at about its pickled size. Files, and the inputs of a
        `flat_map` or `interleave`, are permuted only if no stage that depends on order, such as
        `batch`, lies between them and the shuffle.

        >>> sorted(hr.range(5).shuffle())
        [0, 1, 2, 3, 4]
        """
        if buffer is None:
            return Indexed(with_seed(seed, lambda s: permutation.Shuffle(self._node, s)))
        return Dataset(
            with_seed(seed, lambda s: high_water.buffered_shuffle(self._node, s, buffer))
        )

    def repeat(self, epochs: int | None = None) -> Self:
        """The data `epochs` times over, or without end; each time at a new epoch.

        >>> list(hr.range(2).repeat().take(5))
        [0, 1, 0, 1, 0]
        """
        return type(self)(repeating.Repeat(self._node, epochs))

    def epoch(self, k: int) -> Self:
        """The data as it is in epoch `k`, whichever epoch reads it.

        >>> first, second = hr.range(9).shuffle().epoch(0).repeat(2).batch(9)
        >>> bool((first == second).all())
        True
        """
        return type(self)(repeating.Epoch(self._node, k))

    def take(self, n: int) -> Self:
        """The first `n` elements, or all if there are fewer.

        >>> list(hr.range(10).take(2))
        [0, 1]
        """
        first = selecting.TakeOrSkip("take", self._node, 0, whole_number(n, "take's n", 0))
        return type(self)(taken_apart(first))

    def take_while(self, fn: Callable[[T_co], object], *, seed: int | None = None) -> Dataset[T_co]:
        """The elements before the first for which `fn` is false. It gives endless data an end.

        `fn` sees the elements in order, and none beyond that one. `seed` is as for `map`.

        >>> list(hr.range(5).repeat().take_while(lambda x: x < 3))
        [0, 1, 2]
        """
        return Dataset(take_while.TakeWhile(self._node, fn, seed))

    def skip(self, n: int) -> Self:
        """All but the first `n` elements. A shuffle before it must be pinned by `epoch`, or repeat.

        >>> list(hr.range(10).skip(8))
        [8, 9]
        """
        rest = selecting.TakeOrSkip("skip", self._node, whole_number(n, "skip's n", 0), None)
        return type(self)(kept_apart(rest, "skip"))

    def sample(
        self,
        n: int | None = None,
        *,
        weights: Callable[[T_co], Any] | npt.ArrayLike | None = None,
        balance: Callable[[T_co], object] | npt.ArrayLike | None = None,
        replace: bool = True,
        seed: int = DEFAULT_SEED,
    ) -> Indexed[T_co]:
        """`n` random draws from an `Indexed`, new in each epoch. By default `n` is its length.

        `weights`: each element's relative chance. `balance`: each element's class, so that all
        classes come equally often. Either is a value for each element, or a function that is
        evaluated once for all of them, at first need.

        With `replace=False`, no element comes twice, and `n` defaults to as many as can be drawn.

        >>> draws = hr.range(100).sample(50, balance=lambda x: x < 10)
        >>> sum(x < 10 for x in draws)
        25
        """
        return Indexed(
            with_seed(seed, lambda s: sampling.sample(self._node, n, weights, balance, replace, s))
        )

    def split(
        self,
        fractions: Sequence[float],
        seed: int = 0,
        *,
        key: Callable[[T_co], object] | None = None,
        shuffle: bool = True,
        allow_overlap: bool = False,
    ) -> tuple[Self, ...]:
        """Random, disjoint parts that hold the same elements in every epoch.

        `fractions` sum to 1, or are counts. With `shuffle=False` the parts are consecutive. With
        `key`, which a stream needs, an element's side follows from a hash of `key(element)`. So a
        group stays together, and stays on its side when the data grows. Without `key`, windows
        and samples that share rows are refused, unless you pass `allow_overlap`.

        >>> train, held_out = hr.range(10).split([0.8, 0.2])
        >>> len(train), len(held_out)
        (8, 2)
        """
        parts = splitting.split(self._node, fractions, seed, key, shuffle, allow_overlap)
        return tuple(map(wrap, parts))  # type: ignore[arg-type]

    def shard(
        self,
        index: int | None = None,
        count: int | None = None,
        *,
        remainder: Literal["drop", "pad", "keep"] | None = None,
        by: Literal["elements", "files"] = "elements",
    ) -> Self:
        """Every `count`-th element from `index` on: one rank's part of the data.

        Without arguments they come from torch.distributed, JAX or the launcher's environment.
        Unless the data is endless or divides evenly, choose a `remainder`: "drop" or "pad" give
        all ranks the same length, and "keep" gives each element to exactly one. With `by="files"`,
        each rank reads only its own files, so the ranks' lengths may differ.

        With `by="files"`, `remainder` may only be "keep", and the number of ranks cannot change at
        a restore. Synchronous training hangs if one rank ends early, so `repeat` the data and train
        for a number of steps.

        >>> list(hr.range(5).shard(1, 2, remainder="keep"))
        [1, 3]
        """
        return wrap(sharding.shard(self._node, index, count, remainder, by))  # type: ignore[return-value]

    def enumerate(self) -> Dataset[tuple[int, T_co]]:
        """Pairs of a position and an element.

        >>> list(hr.source(["a", "b"]).enumerate())
        [(0, 'a'), (1, 'b')]
        """
        return type(self)(selecting.Enumerate(self._node))  # type: ignore[return-value]

    def batch(
        self,
        n: int,
        *,
        drop_remainder: bool = False,
        pad: Any = None,
        mask: str | None = None,
        collate: Callable[[list[T_co]], Any] | None = None,
        seed: int | None = None,
    ) -> Dataset[Any]:
        """Each `n` elements as one, with their leaves stacked. Text becomes object arrays.

        `pad`: the value that fills up unequal shapes, or a dict of them by path. `mask`: fills
        up the last batch, and adds a field of this name that is false for all filler, `shard`'s
        too. `collate`: your own function from a list of elements to a batch. `seed`: sets the
        global generators for each call of `collate`.

        A field that holds NumPy values must be in every element. Python values that some dicts lack
        become an object array, with None in the gaps. If the elements are tuples, the mask is added
        as the last item.

        >>> next(iter(hr.source([[1], [2, 3]]).batch(2, pad=0))).tolist()
        [[1, 0], [2, 3]]
        """
        node = batching.Batch(
            self._node,
            n,
            drop_remainder=drop_remainder,
            pad=pad,
            mask=mask,
            collate=collate,
            seed=seed,
        )
        return type(self)(node)

    def unbatch(self) -> Dataset[Any]:
        """The rows of each element, along the first axis of its leaves.

        >>> list(hr.source([{"word": ["a", "b"]}]).unbatch())
        [{'word': 'a'}, {'word': 'b'}]
        """
        return Dataset(batching.Unbatch(self._node))

    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        *,
        key: Callable[[T_co], object] | None = None,
        contiguous: bool = False,
        seed: int | None = None,
    ) -> Dataset[Any]:
        """Stacks of `size` elements, `stride` apart, starting every `shift` (by default `size`).

        Windows at the end are shorter, unless dropped. A change of `key(element)` is such an end.
        With `contiguous`, so is each place where an element was dropped or a file ends. Either
        gives a stream. `seed` sets the global generators for each call of `key`.

        Adding `contiguous` changes the draws of random stages that follow a stage such as `concat`,
        `repeat` or `flat_map`.

        >>> [w.tolist() for w in hr.range(4).window(3, shift=1, drop_remainder=True)]
        [[0, 1, 2], [1, 2, 3]]
        >>> [w.tolist() for w in hr.range(6).filter(lambda x: x != 3).window(2, contiguous=True)]
        [[0, 1], [2], [4, 5]]
        """
        node = windowing.Window(
            self._node, size, shift, stride, drop_remainder, key, seed, contiguous=contiguous
        )
        return wrap(node)

    def bucket(
        self,
        length: Callable[[T_co], int],
        boundaries: Sequence[int],
        batch_sizes: Sequence[int] | None = None,
        *,
        tokens: int | None = None,
        pad: Any = 0,
        pad_to: Literal["longest", "boundary"] = "longest",
        drop_remainder: bool = False,
        mask: str | None = None,
        seed: int | None = None,
    ) -> Dataset[Any]:
        """Padded batches of like `length(element)`, as tf.data's `bucket_by_sequence_length`.

        Each boundary is the least length of the next bucket, and each bucket has its batch size.
        `tokens`, in place of `batch_sizes`, makes each as large as fits so many padded items.
        `pad_to="boundary"` pads to the longest length that a bucket allows. With either, elements
        must be shorter than the last boundary. `drop_remainder` and `mask` treat each bucket's
        short last batch as `batch` does. `seed` sets the global generators for each `length` call.

        With `tokens`, a bucket's batch size is `tokens // (boundary - 1)`. If `pad` is a dict,
        `pad_to="boundary"` applies only to the fields that it names.

        >>> [b.tolist() for b in hr.source([[1], [2, 3, 4], [5, 6]]).bucket(len, [3], [2, 2])]
        [[[1, 0], [5, 6]], [[2, 3, 4]]]
        """
        node = bucket.Bucket(
            self._node,
            length,
            boundaries,
            batch_sizes,
            pad,
            seed,
            tokens=tokens,
            pad_to=pad_to,
            drop_remainder=drop_remainder,
            mask=mask,
        )
        return Dataset(node)

    def pack(self, length: int, *, split: bool = False, pad: Any = 0) -> Dataset[dict[str, Any]]:
        """Dicts of equally long sequences as rows of `length`, with `segment_ids` and `positions`.

        Sequences stay whole, and an overlong one is an error, unless `split`, which joins them in
        order and cuts wherever a row ends. `pad` fills up a row: a number, or a dict of them by
        path, with 0 for the fields that it leaves out.

        `segment_ids` and `positions` are int32, and are always padded with 0. An empty sequence
        adds no segment.

        >>> [row] = hr.source([{"tokens": [7, 8]}, {"tokens": [9]}]).pack(4)
        >>> {name: array.tolist() for name, array in row.items()}
        {'tokens': [7, 8, 9, 0], 'segment_ids': [1, 1, 2, 0], 'positions': [0, 1, 0, 0]}
        """
        return Dataset(pack.Pack(self._node, length, split, pad))

    def transform(
        self, fn: Callable[[Iterator[T_co]], Iterable[U]], *, seed: int | None = None
    ) -> Dataset[U]:
        """`fn(iterator)`: your own stage, which sees all elements of an epoch in order.

        `seed` sets the global generators for the call, and for each element that it gives.

        >>> import itertools
        >>> list(hr.range(4).transform(itertools.accumulate))
        [0, 1, 3, 6]
        """
        return Dataset(transform.Transform(self._node, fn, seed))

    def skip_errors(
        self, limit: int, types: type[Exception] | tuple[type[Exception], ...] = Exception
    ) -> Dataset[T_co]:
        """Drops and counts up to `limit` elements a pass whose reading or mapping raised `types`.

        The first errors go to the `headrace` logger, and a loader has them in `stats()`.

        >>> list(hr.source(["1", "x", "3"]).map(int).skip_errors(1, ValueError))
        [1, 3]
        """
        return Dataset(filtering.SkipErrors(self._node, limit, types))

    def cache(self, path: str | os.PathLike[str] | None = None) -> Indexed[T_co]:
        """The data computed once, at first need, and kept in memory that all workers share.

        With `path`, it is kept in a file in that folder, which later runs use too, unless the
        pipeline, its functions or its input files have changed.

        The file is `data.cache`, or after a `shard`, one for each rank, such as
        `shard-0-of-4.cache`. A file of the older format 1 is still read, but its elements have no
        checksums. Delete it to have it rebuilt with them.

        >>> odd = hr.range(10).filter(lambda x: x % 2).cache()
        >>> len(odd), odd[-1]
        (5, 9)
        """
        if path is None:
            return Indexed(Cache(self._node))
        from headrace.cache.disk import (
            DiskCache,  # It brings all of storage, which is slow to import.
        )

        return Indexed(DiskCache(self._node, path))

    def prefetch(
        self,
        size: int | None = None,
        *,
        memory: int | float | str | None = None,
        workers: int | None = None,
        mode: Literal["process", "thread", "ray"] = "process",
        ordered: bool = True,
        to: Any = None,
        timeout: float | None = None,
    ) -> Loader[T_co]:
        """A `Loader` that makes these same elements ahead of you. It comes last.

        `size` bounds the elements finished or started, and `memory` ("4GB", or bytes) the finished
        ones. Given either, the buffer fills to the first bound; given neither, it starts shallow
        and deepens after stalls. `workers=None` grows the pool while you wait, and `workers=0`
        runs in the caller. `ordered=False` delivers elements as they finish. After `timeout`
        seconds without an element, it raises `TimeoutError` with each worker's stack. `to` gives
        tensors for arrays: "torch", "jax", a device of either, or a JAX sharding.
        `mode="ray"` runs the workers on the Ray cluster that this process is connected to.

        With `ordered=False`, elements overtake each other in an `interleave` if there is one, or
        else in the last maps and filters. `timeout` has no effect with `workers=0`.

        >>> with hr.range(4).map(lambda x: x * x).prefetch() as loader:
        ...     list(loader)
        [0, 1, 4, 9]
        """
        options = PrefetchOptions.checked(
            size, memory=memory, workers=workers, mode=mode, ordered=ordered, timeout=timeout
        )
        return Loader(self._node, options, to)


@tagged("dataset.Indexed")
class Indexed(Dataset[T_co]):
    """A `Dataset` that also has `len()` and `[]`.

    >>> squares = hr.range(100).map(lambda x: x * x)
    >>> len(squares), squares[-1], list(squares[[2, 3]]), list(squares[:20:10])
    (100, 9801, [4, 9], [0, 100])
    """

    __slots__ = ()
    _node: RandomAccess

    def __len__(self) -> int:
        look_at_sources(self._node.output)
        return plain.length(self._node)

    def __bool__(self) -> bool:
        return self._node.length() > 0

    @overload
    def __getitem__(self, which: int | np.integer[Any]) -> T_co: ...
    @overload
    def __getitem__(self, which: slice | Sequence[int] | np.ndarray[Any, Any]) -> Indexed[T_co]: ...
    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice):
            return Indexed(kept_apart(selecting.Slice(self._node, which), "A slice"))
        if hasattr(which, "__index__") and not getattr(which, "ndim", 0):
            return plain.element_at(self._node, whole_number(which, "an index"))
        return Indexed(kept_apart(selecting.Pick(self._node, which), "A list of indices or a mask"))

    if TYPE_CHECKING:  # What keeps an Indexed indexed, told to type checkers.
        # fmt: off
        @overload  # type: ignore[no-overload-impl]
        def map(self, fn: Callable[[T_co], Awaitable[U]], *, batched: Literal[False] = ...,
                concurrency: int = ..., retries: int = ..., retry_on: RetryOn | None = ...,
                rate: float | None = ..., timeout: float | None = ...) -> Indexed[U]: ...
        @overload
        def map(self, fn: Callable[[T_co], U], *, batched: Literal[False] = ...,
                concurrency: int = ..., retries: int = ..., retry_on: RetryOn | None = ...,
                rate: float | None = ..., seed: int | None = ...) -> Indexed[U]: ...
        @overload
        def map(self, fn: Callable[[Any], Any], *, batched: bool, concurrency: int = ...,
                retries: int = ..., retry_on: RetryOn | None = ..., rate: float | None = ...,
                timeout: float | None = ..., seed: int | None = ...) -> Indexed[Any]: ...

        def random_map(self, fn: Callable[[T_co, np.random.Generator], U], seed: int = 0,
                       ) -> Indexed[U]: ...

        @overload  # type: ignore[no-overload-impl,override]
        def shuffle(self, seed: int = 0, *, buffer: None = None) -> Indexed[T_co]: ...
        @overload
        def shuffle(self, seed: int = 0, *, buffer: int | str) -> Dataset[T_co]: ...

        def enumerate(self) -> Indexed[tuple[int, T_co]]: ...

        def batch(self, n: int, *, drop_remainder: bool = False, pad: Any = None,
                  mask: str | None = None, collate: Callable[[list[T_co]], Any] | None = None,
                  seed: int | None = None) -> Indexed[Any]: ...

        @overload  # type: ignore[no-overload-impl]
        def window(self, size: int, shift: int | None = None, stride: int = 1,
                   drop_remainder: bool = False, *, key: None = None,
                   contiguous: Literal[False] = False) -> Indexed[Any]: ...
        @overload
        def window(self, size: int, shift: int | None = None, stride: int = 1,
                   drop_remainder: bool = False, *, key: Callable[[T_co], object] | None = None,
                   contiguous: bool = False, seed: int | None = None) -> Dataset[Any]: ...
        # fmt: on
