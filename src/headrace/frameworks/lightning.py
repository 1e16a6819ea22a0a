"""What makes a loader exact under Lightning, whose loop tells a loader too little.

- For a loader with no length it holds one batch ahead, which a checkpoint must not count.
- On a resume it makes its iterator first, and announces the epoch after.
- With `max_steps`, a resume can leave its count of epochs ahead of the data's.

It has no hook for any of these, so the loop is found among the callers. Lightning is not imported.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from headrace.frameworks.protocols import Resumable

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_MOST_FRAMES = 12


def _caller(class_name: str) -> Any:
    """The nearest of Lightning's loops and fetchers among the callers, if it is of this class."""
    if not any(name in sys.modules for name in _PACKAGES):
        return None
    loops = tuple(f"{name}.loops." for name in _PACKAGES)
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if str(frame.f_globals.get("__name__")).startswith(loops):
            owner = frame.f_locals.get("self")
            return owner if any(c.__name__ == class_name for c in type(owner).__mro__) else None
        frame = frame.f_back
    return None


def reader_ahead() -> Callable[[], bool] | None:
    """If Lightning is calling `iter`: whether it holds a batch ahead, which it decides later."""
    if (fetcher := _caller("_PrefetchDataFetcher")) is None:
        return None
    reference = weakref.ref(fetcher)
    return lambda: getattr(reference(), "length", 0) is None


_lags: weakref.WeakKeyDictionary[Resumable, tuple[weakref.ref[Any], int]]
_lags = weakref.WeakKeyDictionary()
"""For a resumed loader: its loop, and by how many epochs that counts ahead of it."""


class Sampler:
    """`loader.sampler`, for code that announces epochs as it would to a `DistributedSampler`."""

    def __init__(self, loader: Resumable) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        loader, loop = self._loader, _caller("_FitLoop")
        if loop is None:
            loader.set_epoch(epoch)
            return
        if loop.restarting:  # Then the loader has its saved state, which knows better.
            _lags[loader] = weakref.ref(loop), epoch - _epoch_to_resume(loader, loop)
        if (lag := _lags.get(loader)) and lag[0]() is loop:
            epoch -= lag[1]
        if epoch != loader.epoch:
            loader.set_epoch(epoch)
            if loop.restarting or loop.is_resuming or loop.trainer.current_epoch == 0:
                iter(loop._data_fetcher)  # it would go on with the iterator that has just ended


def _epoch_to_resume(loader: Resumable, loop: Any) -> int:
    state, inner, epochs = loader.state_dict(), loop.epoch_loop, loop.epoch_progress
    if not (inner.batch_progress.is_last_batch and state["taken"]):
        return loader.epoch
    if not inner.restarted_on_train_batch_end:
        # It enters the finished epoch once more. This ends the iterator, which
        # limit_train_batches may have left with more to give.
        loader.load_state_dict(state)
        return loader.epoch
    if loop.restarted_mid_epoch and epochs.current.started == epochs.current.processed:
        # It begins the next epoch without counting it as begun. It would then take each later
        # checkpoint for one from an epoch's end, and load no state from it.
        epochs.increment_ready()
        epochs.increment_started()
    return loader.epoch + 1
