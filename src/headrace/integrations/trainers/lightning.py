"""The callback that makes our loaders exact in Lightning, which finds it through an entry point.

Lightning's loop tells a loader too little:

- It saves only the first rank's state.
- For a loader with no length it holds one batch ahead, which a checkpoint must not count.
- On a resume it makes its iterator first, and announces the epoch after.
- With `max_steps`, a resume can leave its count of epochs ahead of the data's.
- After a stream's last batch, a resume goes on counting batches where it should start from 0.
- It starts the shorter of several loaders over within an epoch.

Versions before 2.5.3 do not signal a resume. With `overfit_batches`, every epoch repeats epoch 0.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from headrace.api.loading.loader import Loader
from headrace.integrations.trainers import wrapping

# The n-th further pass of a short loader within epoch e is its epoch e + n times this.
EPOCHS_BETWEEN_PASSES = 2**32

_PACKAGES = "lightning.pytorch", "pytorch_lightning"
_INTERNALS = (
    "_data_fetcher",
    "is_resuming",
    "restarted_mid_epoch",
    "epoch_loop.restarted_on_train_batch_end",
)
_KEY = "headrace"


def callbacks() -> list[Any]:
    return [_callback()]


def _callback() -> Any:
    bases = (sys.modules[name].Callback for name in _PACKAGES if name in sys.modules)
    return _callback_class(*bases)()


@functools.cache
def _callback_class(*bases: type) -> type:
    """Lightning comes as two packages, each with a base class of its own."""
    return type("HeadraceLoaders", (_CallbackHooks, *bases), {})


class _CallbackHooks:
    _holds_a_batch = False
    _loaded: Sequence[Any] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, ()

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        process = trainer.strategy.process_dataloader
        if stage == "fit" and not isinstance(process, _LoaderProcessor):
            trainer.strategy.process_dataloader = _LoaderProcessor(trainer, process)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        if isinstance(vars(trainer.strategy).get("process_dataloader"), _LoaderProcessor):
            del trainer.strategy.process_dataloader

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """A `DataLoader` that was saved after an epoch's last batch has given an empty iterator."""
        loop, loaders = trainer.fit_loop, _saved_loaders(trainer)
        if not any(map(wrapping.is_data_loader, loaders)):
            return
        _check_version(trainer)
        _confirm_resumes(trainer)
        inner, states, self._loaded = loop.epoch_loop, self._loaded, ()
        if not (loop.is_resuming and inner.batch_progress.is_last_batch):
            return
        for loader, state in zip(loaders, () if loop.restarting else states, strict=False):
            if wrapping.is_data_loader(loader):  # Lightning loads no state at an epoch's end.
                loader.load_state_dict(state)
                iter(loader)
        if inner.restarted_on_train_batch_end:
            _count_a_new_epoch(loop)
        if inner.restarted_on_train_batch_end or not loop.restarting:
            announce = sys.modules[type(loop).__module__]._set_sampler_epoch
            for loader in loaders:
                announce(loader, loop.epoch_progress.current.processed)
            _start_lazily(loop)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        _confirm_resumes(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        fetcher = getattr(trainer.fit_loop, "_data_fetcher", None)
        self._holds_a_batch = bool(getattr(fetcher, "batches", None))

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loaders = _saved_loaders(trainer)
        if not any(map(wrapping.is_ours, loaders)):
            return
        states = _states_in(checkpoint)
        is_spent = trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
        for number, loader in enumerate(loaders):
            if wrapping.is_data_loader(loader):
                states[number] = loader._current_state(
                    without_the_last=self._holds_a_batch, is_spent=is_spent
                )
        if trainer.world_size > 1:
            checkpoint[_KEY] = wrapping.of_all_ranks(states)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if _KEY in checkpoint:
            _states_in(checkpoint)[:] = wrapping.of_this_rank(checkpoint[_KEY], trainer.global_rank)
        with contextlib.suppress(KeyError):  # It has only weights, or its loaders had no state.
            self._loaded = _states_in(checkpoint)


def _saved_loaders(trainer: Any) -> list[Any]:
    combined = getattr(trainer.fit_loop, "_combined_loader", None)
    loaders = [] if combined is None else combined.flattened
    return [
        each for each in loaders if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
    ]


def _confirm_resumes(trainer: Any) -> None:
    """Lightning may leave an epoch after one batch, which a loader would take for a mere look."""
    for loader in filter(wrapping.is_data_loader, _saved_loaders(trainer)):
        loader._confirm_resume()


def _start_lazily(loop: Any) -> None:
    """Gives Lightning new iterators, which draw their seeds only at their first `next`.

    It has yet to make the iterator of the validation that it skips. That one draws from the global
    generator too, and does so first in an unbroken run.
    """
    combined = loop._combined_loader
    loaders = combined.flattened
    combined.flattened = [_LazyStart(x) if wrapping.is_data_loader(x) else x for x in loaders]
    try:
        iter(loop._data_fetcher)
    finally:
        combined.flattened = loaders


class _LazyStart(wrapping.LoaderWrapper):
    def __iter__(self) -> Iterator[Any]:
        yield from self._loader


def _states_in(checkpoint: dict[str, Any]) -> list[Any]:
    states: list[Any] = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    return states


def _check_version(trainer: Any) -> None:
    for name in _INTERNALS:
        try:
            operator.attrgetter(name)(trainer.fit_loop)
        except AttributeError:
            package = type(trainer.fit_loop).__module__.partition(".")[0]
            raise wrapping.unknown_version(package, name, extra="lightning") from None


class _LoaderProcessor:
    """Stands for the strategy's `process_dataloader`, and wraps a `Loader` that is trained on."""

    def __init__(self, trainer: Any, process: Any) -> None:
        self._trainer, self._process = trainer, process

    def __call__(self, loader: Any) -> Any:
        if isinstance(loader, wrapping.LoaderWrapper):
            loader = loader._loader
        trainer = self._trainer
        if isinstance(loader, Loader) and not (trainer.evaluating or trainer.sanity_checking):
            _check_version(trainer)
            loader = _LightningBatches(loader, trainer)
        return self._process(loader)


class _LightningBatches(wrapping.LoaderWrapper):
    """A `Loader` as Lightning trains on it. Lightning announces epochs through its `sampler`."""

    def __init__(self, loader: Loader[Any], trainer: Any) -> None:
        super().__init__(loader)
        self._loop, self._overfits = trainer.fit_loop, trainer.overfit_batches > 0
        self._has_run_out = self._is_cut = False

    @property
    def sampler(self) -> Any:
        return SimpleNamespace(set_epoch=self._announce)

    def __iter__(self) -> Iterator[Any]:
        if self._has_run_out:
            step = 0 if self._overfits else EPOCHS_BETWEEN_PASSES
            self._loader.set_epoch(self._loader.epoch + step)
        self._has_run_out = self._is_cut = False
        return self._read(iter(self._loader))

    def _read(self, batches: Any) -> Iterator[Any]:
        """A batch that Lightning holds ahead is only lent. It is taken when it asks for more."""
        fetcher = self._loop._data_fetcher
        lends = hasattr(fetcher, "batches") and fetcher.length is None
        while not self._is_cut:
            try:
                yield batches._peek() if lends else next(batches)
            except StopIteration:
                break
            if lends and not self._is_cut:
                next(batches)
        self._has_run_out = True

    def _announce(self, epoch: int) -> None:
        loader, loop = self._loader, self._loop
        self._has_run_out = False
        lags = vars(loop).setdefault("_headrace_lags", {})
        number = loop._combined_loader.flattened.index(self)
        is_going_on = False
        if loop.restarting:  # Then the loader has its saved state, which knows better.
            resumed, is_going_on = self._epoch_to_resume(epoch)
            lags[number] = epoch - resumed
        if is_going_on:
            if loader.epoch >= EPOCHS_BETWEEN_PASSES:
                getattr(loop._combined_loader._iterator, "_consumed", {})[number] = True
            return
        epoch = 0 if self._overfits else epoch - lags.get(number, 0)
        is_first = loop.restarting or loop.is_resuming or loop.trainer.current_epoch == 0
        if epoch != loader.epoch or not is_first or loop.restarting:
            loader.set_epoch(epoch)
            if is_first:
                iter(loop._data_fetcher)  # It would go on with the iterator that it has.

    def _epoch_to_resume(self, announced: int) -> tuple[int, bool]:
        """The epoch to go on with, and whether the iterator that Lightning has is the right one."""
        loader, inner = self._loader, self._loop.epoch_loop
        state, at_end = loader.state_dict(), inner.batch_progress.is_last_batch
        epoch = loader.epoch % EPOCHS_BETWEEN_PASSES
        if at_end and inner.restarted_on_train_batch_end:
            _count_a_new_epoch(self._loop)
        if not (state["taken"] or loader.epoch):
            # reload_dataloaders_every_n_epochs has replaced the one with the state.
            return announced, announced == 0
        if not (at_end and (state["taken"] or epoch != loader.epoch)):
            return epoch, True
        if inner.restarted_on_train_batch_end:
            return epoch + 1, False
        # It enters the finished epoch once more, where limit_train_batches may have left more.
        self._is_cut = True
        return epoch, True


def _count_a_new_epoch(loop: Any) -> None:
    # It counts batches from 0 again only once they reach this, which a stream's never do.
    loop.epoch_loop.batch_progress.current.completed = loop.trainer.num_training_batches
    epochs = loop.epoch_progress
    if loop.restarted_mid_epoch and epochs.current.started == epochs.current.processed:
        # It begins the next epoch without counting it as begun. It would then take each later
        # checkpoint for one from an epoch's end, and load no state from it.
        epochs.increment_ready()
        epochs.increment_started()
