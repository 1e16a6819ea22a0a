"""One pass of a sampler, in the trainer, which a saved state can bring back to where it was.

A sampler with a `state_dict` is given that. Any other is run again from its start, with the
generators as they were then, and a digest of its indices tells whether they have come the same way.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler

from headrace.data.digests import running_digests
from headrace.integrations.pytorch import draws, own_states
from headrace.support.errors import StateError

_NOT_REPLAYABLE = (
    "The DataLoader cannot go on from this state: its sampler gives other indices than it did, so "
    "some examples would be repeated and others lost. Build the sampler as it was. If it draws "
    "from a global generator during the epoch, give it one of its own, or state_dict and "
    "load_state_dict. To start the epoch over, load no state."
)


def up_to(count: int, iterator: Iterator[Any]) -> list[Any]:
    """`islice` would call the iterator's `__iter__`, by which many start over."""
    return list(map(next, itertools.repeat(iterator, count)))


class SamplerPass:
    def __init__(self, loader: Any) -> None:
        sampler = loader._index_sampler
        self._roots = {"generator": loader.generator, "sampler": sampler}
        self._dataset = loader.dataset
        # Torch's own hides the iterator of the sampler within, whose state is needed.
        self._batching = sampler if type(sampler) is BatchSampler else None
        self._sampler: Any = sampler if self._batching is None else sampler.sampler
        self._iterator: Iterator[Any] | None = None
        self._starts: list[list[draws.Saved]] = []
        """The global and the held generators before `iter`, and before the first `next`."""

        self._digest = 0
        self.drawn = 0
        self.is_over = False

    def held(self) -> draws.OrderState:
        return draws.OrderState(self._roots, self._dataset)

    def start(self) -> None:
        """Torch calls a sampler at the same moments, so both leave the generators alike."""
        if self._batching is None:
            self._starts = [[draws.save_globals(), self.held().save()]]
            self._iterator = iter(self._sampler)

    def draw(self) -> list[Any]:
        """A list with the next batch's indices as its one item, or an empty list at the end."""
        if self.is_over:
            return []
        if not self.drawn:
            self._starts.append([draws.save_globals(), self.held().save()])
        found = self._next()
        self.is_over |= not found
        if found:
            self.drawn += 1
            self._digest = int(running_digests(found, self._digest)[0])
        return found

    def _next(self) -> list[Any]:
        if self._iterator is None:
            self._iterator = iter(self._sampler)
        if (batching := self._batching) is None:
            return up_to(1, self._iterator)
        indices = up_to(batching.batch_size, self._iterator)
        # A sampler's own state may be at the next epoch's start now, and must not be read on.
        self.is_over = len(indices) < batching.batch_size
        return [indices] if indices and not (self.is_over and batching.drop_last) else []

    def save_between_epochs(self) -> dict[str, Any]:
        return {"held": self.held().save(), "own": own_states.save(self._sampler)}

    def restore_between_epochs(self, saved: dict[str, Any], *, is_own_rank: bool) -> None:
        own_states.load(self._sampler, saved["own"])
        self.held().restore(saved["held"], only_counts=not is_own_rank)

    def save(self, pending: dict[int, Any]) -> dict[str, Any]:
        """`pending` has the indices of the batches that were drawn and not taken, by number."""
        own = own_states.save(self._sampler, self._iterator)
        return {
            "held": self.held().save(),
            "own": own,
            "drawn": self.drawn,
            "is_over": self.is_over,
            "digest": self._digest,
            "pending": sorted(pending),
            "indices": [pending[number] for number in sorted(pending)] if own else [],
            "starts": [] if own else list(self._starts),
        }

    def resume(self, saved: dict[str, Any]) -> dict[int, Any]:
        """Goes back to where `save` was called, and returns what was `pending` then."""
        with draws.globals_kept():
            if not saved["own"]:
                pending = self._replay(saved)
            else:
                pending = dict(zip(saved["pending"], saved["indices"], strict=True))
                self._iterator = own_states.resumed(self._sampler, saved["own"])
                self.drawn, self._digest = saved["drawn"], saved["digest"]
        self.held().restore(saved["held"])
        self.is_over = saved["is_over"]
        return pending

    def _replay(self, saved: dict[str, Any]) -> dict[int, Any]:
        starts, wanted, pending = list(saved["starts"]), set(saved["pending"]), {}
        if self._batching is None and starts:
            self._restore(*starts.pop(0))
            self.start()
        if starts:
            self._restore(*starts.pop())
        while self.drawn < saved["drawn"] and (found := self.draw()):
            if self.drawn - 1 in wanted:
                pending[self.drawn - 1] = found[0]
        if (self.drawn, self._digest) != (saved["drawn"], saved["digest"]):
            raise StateError(_NOT_REPLAYABLE)
        return pending

    def _restore(self, global_states: draws.Saved, held: draws.Saved) -> None:
        draws.restore_globals(global_states)
        self.held().restore(held)
