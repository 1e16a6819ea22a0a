"""What makes a loader exact under Lightning, whose loop tells a loader too little.

- For a loader with no length it holds one batch ahead, which a checkpoint must not count.
- On a resume it makes its iterator first, and announces the epoch after.
- With `max_steps`, a resume can leave its count of epochs ahead of the data's.
- After a stream's last batch, a resume goes on counting batches where it should start from 0.

It has no hook for any of these, so the loop is found among the callers. Lightning is not imported.
"""

from __future__ import annotations

import functools
import operator
import sys
import warnings
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from headrace.frameworks.protocols import Resumable, unknown_version

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_MOST_FRAMES = 12
_INTERNALS = (
    "fetchers._PrefetchDataFetcher",
    "fit_loop._FitLoop.is_resuming",
    "fit_loop._FitLoop.restarted_mid_epoch",
    "training_epoch_loop._TrainingEpochLoop.restarted_on_train_batch_end",
)


@functools.cache
def _check_version(package: str) -> None:
    """A class of another name would never be found, and resumes would be wrong without a word."""
    for name in _INTERNALS:
        try:
            operator.attrgetter(f"loops.{name}")(sys.modules[package])
        except AttributeError:
            raise unknown_version(package, name, extra="lightning") from None


def _caller(class_name: str) -> Any:
    """The nearest of Lightning's loops and fetchers among the callers, if it is of this class."""
    if not any(name in sys.modules for name in _PACKAGES):
        return None
    loops = tuple(f"{name}.loops." for name in _PACKAGES)
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if (module := str(frame.f_globals.get("__name__"))).startswith(loops):
            _check_version(module.partition(".loops.")[0])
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


_lags: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""By how many epochs a loop counts ahead of its data. A loop that is not here has just begun."""


class Sampler:
    """`loader.sampler`, for code that announces epochs as it would to a `DistributedSampler`."""

    def __init__(self, loader: Resumable, *, one_state_serves_all_ranks: bool) -> None:
        self._loader = loader
        self._one_state_serves_all_ranks = one_state_serves_all_ranks

    def set_epoch(self, epoch: int) -> None:
        loader, loop = self._loader, _caller("_FitLoop")
        if loop is None:
            loader.set_epoch(epoch)
            return
        if loop not in _lags and not self._one_state_serves_all_ranks:
            _warn_of_one_state(loop.trainer)
        if loop.restarting:  # Then the loader has its saved state, which knows better.
            _lags[loop] = epoch - _epoch_to_resume(loader, loop, epoch)
        epoch -= _lags.setdefault(loop, 0)
        if epoch != loader.epoch:
            loader.set_epoch(epoch)
            if loop.restarting or loop.is_resuming or loop.trainer.current_epoch == 0:
                iter(loop._data_fetcher)  # it would go on with the iterator that has just ended


def _warn_of_one_state(trainer: Any) -> None:
    """Now, since the error at a resume comes when the other ranks' states are long lost."""
    if trainer.world_size == 1 or not trainer.checkpoint_callbacks:
        return
    hooks = [owner.on_save_checkpoint for owner in (trainer.lightning_module, *trainer.callbacks)]
    if all(str(getattr(hook, "__module__", "")).startswith(_PACKAGES) for hook in hooks):
        warnings.warn(
            f"Lightning saves only the first rank's loader, but each of the {trainer.world_size} "
            "ranks needs its own state to resume this pipeline. Save them in on_save_checkpoint, "
            'as "Several ranks" in docs/frameworks.md shows.',
            stacklevel=3,
        )


def _epoch_to_resume(loader: Resumable, loop: Any, announced: int) -> int:
    state, inner = loader.state_dict(), loop.epoch_loop
    at_end = inner.batch_progress.is_last_batch
    if at_end and inner.restarted_on_train_batch_end:
        _count_a_new_epoch(loop)
    if not (state["taken"] or loader.epoch):
        return announced  # reload_dataloaders_every_n_epochs has replaced the one with the state
    if not (at_end and state["taken"]):
        return loader.epoch
    if inner.restarted_on_train_batch_end:
        return loader.epoch + 1
    # It enters the finished epoch once more. This ends the iterator, which limit_train_batches
    # may have left with more to give.
    loader._end_iterator()
    loader.load_state_dict(state)
    return loader.epoch


def _count_a_new_epoch(loop: Any) -> None:
    # It counts batches from 0 again only once they reach this, which a stream's never do.
    loop.epoch_loop.batch_progress.current.completed = loop.trainer.num_training_batches
    epochs = loop.epoch_progress
    if loop.restarted_mid_epoch and epochs.current.started == epochs.current.processed:
        # It begins the next epoch without counting it as begun. It would then take each later
        # checkpoint for one from an epoch's end, and load no state from it.
        epochs.increment_ready()
        epochs.increment_started()
