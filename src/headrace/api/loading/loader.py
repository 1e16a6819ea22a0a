"""The `Loader`: its public methods and their docstrings. The logic is in `driver.py`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

from headrace.api import plain
from headrace.api.loading.device_transfer import DeviceTransfer, iterator_for
from headrace.api.loading.driver import Driver
from headrace.api.loading.options import PrefetchOptions
from headrace.api.loading.receiver import Receiver
from headrace.api.loading.turns import LOST_TO_A_STATE
from headrace.diagnosis import saving, trace
from headrace.diagnosis.stats import Stats
from headrace.graph.node import Node, Recipe
from headrace.graph.traits import look_at_sources
from headrace.protocol.reports import Report
from headrace.support import plugins
from headrace.support.arguments import type_name, whole_number
from headrace.support.progress import Progress

T_co = TypeVar("T_co", covariant=True)

FIRST_FILL_PAUSE = 0.001
LONGEST_FILL_PAUSE = 0.05


class Loader(Generic[T_co]):
    """What `Dataset.prefetch` gives. Work starts at the first `iter` or `fill`.

    Each `iter` starts the next epoch on the same workers, which see your program as it is then. A
    look at one element does not count as an epoch. The elements are yours: writable, and never
    overwritten.

    It has a `len` if its dataset is an `Indexed`, or is a stream whose source has `__len__` and
    whose stages keep the count predictable.

    >>> with hr.range(100).batch(10).prefetch(memory="1MB") as loader:
    ...     loader.fill()
    ...     loader.stats().buffered_elements
    10
    """

    batch_sampler = None
    """Code that finds a `sampler` expects this beside it."""

    def __new__(cls, node: object = None, *_: Any, **__: Any) -> Self:
        # Ahead of `__init__`, which would only complain about a DataLoader's arguments.
        if not isinstance(node, Node):
            raise TypeError(
                f"A Loader is made by prefetch, but hr.Loader was called with {type_name(node)}. "
                "Write hr.source(data).batch(32).prefetch()."
            )
        return super().__new__(cls)

    def __init__(self, node: Node, options: PrefetchOptions, to: Any) -> None:
        options.prepare_for(node)
        self._recipe = node
        self._driver = Driver(node, options)
        self._transfer: DeviceTransfer | None = None
        if to is not None:
            self._transfer = plugins.load("targets").transfer_for(to)

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or was read last.

        >>> with hr.range(3).prefetch(workers=0) as loader:
        ...     [(sum(loader), loader.epoch) for _ in range(2)]
        [(3, 0), (3, 1)]
        """
        return self._driver.turns.origin.epoch

    @property
    def sampler(self) -> Any:
        """For training loops that announce each epoch to a sampler: it has `set_epoch`.

        >>> loader = hr.range(3).prefetch(workers=0)
        >>> loader.sampler.set_epoch(5)
        >>> loader.epoch
        5
        """
        return SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, k: int) -> None:
        """Makes the next `iter` give epoch `k`: from a loaded state of it, or else from its start.

        >>> with hr.range(3).shuffle().prefetch(workers=0) as loader:
        ...     loader.set_epoch(5)
        ...     list(loader) == list(hr.range(3).shuffle().epoch(5))
        True
        """
        if (origin := self._driver.turns.choose_epoch(whole_number(k, "the epoch", 0))) is not None:
            self._driver.move_to(origin, follows=True)

    def state_dict(self) -> dict[str, Any]:
        """Where you are in the data, as JSON. It is cheap enough to call at every step.

        >>> squares = hr.range(5).map(lambda x: x * x)
        >>> with squares.prefetch() as loader:
        ...     first = next(iter(loader))
        ...     state = loader.state_dict()
        >>> with squares.prefetch() as loader:
        ...     loader.load_state_dict(state)
        ...     list(loader)
        [1, 4, 9, 16]
        """
        return self._driver.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        """Makes the next `iter` go on from a `state_dict()`, whatever workers had made it.

        A state that is damaged or from another pipeline raises `StateError`, and changes nothing.

        >>> first, second = (hr.range(5).prefetch(workers=0) for _ in range(2))
        >>> next(iter(first))
        0
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [1, 2, 3, 4]
        """
        origin = self._driver.format_of(self._recipe).read(state)
        self._driver.turns.forget_choices()
        self._driver.move_to(origin, refusal=LOST_TO_A_STATE, follows=True)

    def __iter__(self) -> Iterator[T_co]:
        if self._transfer is not None and self._transfer.starts_on_a_thread:
            self._driver.aside = self._driver.reading
        with self._driver.aside:
            self._driver.receiver_at_start()
            return iterator_for(self._driver, self._transfer)

    def __len__(self) -> int:
        if not self._recipe.output.has_length:
            raise TypeError(
                "This loader reads a stream, whose length is not known ahead. "
                "A .cache() before prefetch would give it one."
            )
        receiver = self._driver.turns.receiver
        if not self._driver.node.output.endless and (receiver is None or receiver.ended):
            look_at_sources(self._driver.node.output)
            self._driver.run_prepasses(self._driver.node, by_position=True)
        return plain.length(self._recipe)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        where = "closed" if self._driver.is_closed else f"epoch {self.epoch}"
        return f"<Loader {plain.outline(self._driver.node)}, {where}>"

    def fill(self) -> None:
        """Waits until the buffer is full or the data ends, with a progress bar on a terminal.

        >>> with hr.range(10).repeat().batch(4).prefetch(8) as loader:
        ...     loader.fill()
        ...     loader.stats().buffered_elements
        8
        """
        receiver = self._driver.turns.receiver
        is_after_a_look = self._driver.turns.was_a_look and not self._driver.turns.is_being_read
        if receiver is None or receiver.ended or self._driver.is_closed or is_after_a_look:
            receiver = self._driver.receiver_at_start()
        # A second death may be an element's doing, which is dealt with at that element's place.
        if (lost := self._fill_once(receiver).lost) is not None and receiver.error is None:
            receiver.recover(lost, stacklevel=3)
            self._fill_once(receiver)

    def _fill_once(self, receiver: Receiver) -> Report:
        executor, pause = self._driver.running_executor(), FIRST_FILL_PAUSE
        executor.request(receiver.taken())
        if receiver.rounds is not None:
            receiver.rounds.allow_due()
        check = receiver.time_limit()
        with Progress("Filling the buffer", 1.0) as progress:
            while not (
                report := executor.report(filling=True, patience=self._driver.options.timeout)
            ).full:
                if check is not None:
                    check()
                if progress.is_due:
                    progress.show(*self._driver.observe(report).fill_level())
                time.sleep(pause)
                pause = min(2 * pause, LONGEST_FILL_PAUSE)
        return report

    def stats(self) -> Stats:
        """Each stage's counts and time, the buffer's fill, your wait, and a verdict on them.

        >>> with hr.range(100).filter(lambda x: x % 4 == 0).prefetch() as loader:
        ...     total = sum(loader)
        ...     [(stage.name, stage.elements_out) for stage in loader.stats().stages]
        [('range', 100), ('filter(<lambda>)', 25)]
        """
        return self._driver.observation().stats()

    def report(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page: the verdict, the stages, and the buffer and stalls over time.

        >>> with hr.range(100).batch(10).prefetch(mode="thread") as loader:
        ...     batches = list(loader)
        >>> loader.report("report.html")
        """
        from headrace.diagnosis import page  # It is slow to import, and rarely needed.

        saving.save(page.page_of(self._driver.observation(history=True)), path, "report.html")

    def trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the workers' latest steps, your stalls and the buffer's fill, for Perfetto.

        >>> with hr.range(100).batch(10).prefetch(mode="thread") as loader:
        ...     batches = list(loader)
        >>> loader.trace("trace.json")
        """
        saving.save(trace.trace_of(self._driver.observation(history=True)), path, "trace.json")

    def close(self) -> None:
        """Ends the workers and frees the buffer. Dropping the loader does the same.

        >>> loader = hr.range(3).repeat().prefetch()
        >>> next(iter(loader))
        0
        >>> loader.close()
        >>> loader.stats().worker_pids
        ()
        """
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Loader owns processes and cannot be pickled. Pickle its dataset instead."
        )

    def __getitems__(self, indices: object) -> NoReturn:
        """Only a `DataLoader` calls this, when it was given a loader as its dataset."""
        raise TypeError(
            "A DataLoader expected a dataset, but got a Loader, which takes the DataLoader's "
            "place. Iterate the Loader itself. For Hugging Face's Trainer, write: "
            "class Trainer(hr.TrainerMixin, transformers.Trainer)."
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            datasets = [*Recipe.__subclasses__(), *Recipe.__subclasses__()[0].__subclasses__()]
            if not name.startswith("_") and any(hasattr(dataset, name) for dataset in datasets):
                raise AttributeError(
                    f"A Loader has no {name}(), because prefetch comes last in a pipeline. "
                    f"Write dataset.{name}(...).prefetch(...)."
                )
            raise AttributeError(f"'Loader' object has no attribute {name!r}", name=name, obj=self)
