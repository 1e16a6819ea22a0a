"""Loaders in Hugging Face's `Trainer`, which would put any dataset into a torch `DataLoader`."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from headrace.api.loading.loader import Loader
from headrace.integrations.trainers import wrapping
from headrace.integrations.trainers.accelerate import PreparedLoader
from headrace.integrations.trainers.filler import Filler, RowCounts
from headrace.integrations.transfers.targets import transfer_for
from headrace.support.errors import PipelineError, StateError

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

_HOOKS = ("get_resumed_dataloader", "_save_rng_state", "_load_optimizer_and_scheduler")


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Lets a Hugging Face `Trainer` take a `Loader` or an `hr.DataLoader` in place of a dataset.

    Each rank's position in the training data is saved in each checkpoint, and restored from it.
    It comes first among the bases.

    The position is in the checkpoint's file `headrace_state_<rank>`, which `ignore_data_skip=True`
    ignores. It needs Transformers 5.27.1. Older versions carry gradients past the end of a stream,
    so a resumed run would differ.

    >>> import transformers
    >>> class Trainer(hr.TrainerMixin, transformers.Trainer):
    ...     pass
    >>> import torch
    >>> arguments = transformers.TrainingArguments("out", report_to=[])
    >>> with hr.arrays({"input": np.ones((6, 4), "float32")}).batch(2).prefetch() as loader:
    ...     trainer = Trainer(torch.nn.Linear(4, 1), arguments, train_dataset=loader)
    ...     len(trainer.get_train_dataloader())
    3
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        before = cls.__mro__[: cls.__mro__.index(TrainerMixin)]
        if any(base.__module__ == "transformers.trainer" for base in before):
            raise TypeError(
                "hr.TrainerMixin has no effect after the Trainer. Put it first: "
                f"class {cls.__name__}(hr.TrainerMixin, transformers.Trainer)."
            )
        for base in cls.__mro__:
            if base.__module__ == "transformers.trainer":
                # An override that is never called would leave checkpoints without the state.
                for hook in _HOOKS:
                    if not hasattr(base, hook):
                        raise wrapping.unknown_version("transformers", hook, extra="transformers")

    _headrace_batches: Any = None
    """What it trains on, if that is ours."""

    def get_train_dataloader(self) -> Any:
        data = self.train_dataset
        if not wrapping.is_ours(data):
            return super().get_train_dataloader()
        is_loader = isinstance(data, Loader)
        self._headrace_batches = (
            _TrainingBatches(data) if is_loader else self.accelerator.prepare(data)
        )
        return self._headrace_batches

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str) and self.eval_dataset is not None:
            data = self.eval_dataset[data]
        if wrapping.is_ours(data):
            return self._for_evaluation(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if wrapping.is_ours(test_dataset):
            return self._for_evaluation(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def _for_evaluation(self, data: Any) -> Any:
        if isinstance(data, Loader):
            return _EvaluationBatches(data, self.accelerator)
        # Once, so that persistent workers last from one evaluation to the next.
        prepared = self.__dict__.setdefault("_headrace_prepared", {})
        if data not in prepared:
            prepared[data] = self.accelerator.prepare(data)
        return prepared[data]

    def evaluation_loop(self, dataloader: Any, *others: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _EvaluationBatches):
            return super().evaluation_loop(dataloader, *others, **options)
        gather: Callable[[Any], Any] = vars(self)["gather_function"]
        repeats = self.args.eval_batch_size
        self.gather_function = lambda data: gather(dataloader.by_example(data, repeats))
        try:
            return super().evaluation_loop(dataloader, *others, **options)
        finally:
            self.gather_function = gather

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _TrainingBatches):
            dataloader.skipped = num_batches
        if dataloader is self._headrace_batches:
            return dataloader  # Its state has put it there already.
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _save_rng_state(self, output_dir: str) -> None:
        """Unlike a callback, this runs on each rank before the checkpoint is complete."""
        super()._save_rng_state(output_dir)
        if (batches := self._headrace_batches) is not None:
            wrapping.StateFiles(batches, "state", self.args.process_index).write(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        batches = self._headrace_batches
        if not checkpoint or batches is None or self.args.ignore_data_skip:
            return
        files = wrapping.StateFiles(batches, "state", self.args.process_index)
        path = files.find(checkpoint)
        try:
            state = files.read(path)
        except (OSError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
            raise StateError(
                f"Expected the loader's state in {path}, but could not read it: {error}. To resume "
                "without the place in the data, pass ignore_data_skip=True to TrainingArguments."
            ) from None
        batches.load_state_dict(state)


class _WithDataset:
    _filler: Filler

    @property
    def dataset(self) -> range:
        """The `Trainer` counts examples by the length of a loader's `dataset`."""
        if (count := self._filler.examples()) is None:
            raise AttributeError("dataset")
        return range(count)


class _TrainingBatches(_WithDataset, wrapping.LoaderWrapper):
    skipped = 0
    """How many batches of the resumed epoch the `Trainer` takes for done."""

    def __init__(self, loader: Loader[Any]) -> None:
        super().__init__(loader)
        self._as_tensors, self._filler = transfer_for("torch"), Filler(loader)
        self._is_restored = False

    def __iter__(self) -> Iterator[Any]:
        return map(self._as_tensors.start, map(self._filler.real_rows, self._loader))

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        self._is_restored = True

    def set_epoch(self, epoch: int) -> None:
        loader, restored, self._is_restored = self._loader, self._is_restored, False
        if (length := wrapping.known_length(loader)) is None:
            return  # Without a length, a resumed Trainer counts epochs from 0 again.
        taken = min(loader.state_dict()["taken"], length)
        if restored and loader.epoch * length + taken != epoch * length + self.skipped:
            raise StateError(
                f"The Trainer's step count puts it after {self.skipped} batches of epoch {epoch}, "
                f"but the loader's state is after {taken} of epoch {loader.epoch}. Keep ranks x "
                "batch size and gradient_accumulation_steps as they were, or pass "
                "ignore_data_skip=True to TrainingArguments."
            )
        loader.set_epoch(epoch)


class _EvaluationBatches(_WithDataset, PreparedLoader):
    """The model sees no filler. A rank that has run out repeats a row, which counts for nothing."""

    def __init__(self, loader: Loader[Any], accelerator: Any) -> None:
        super().__init__(loader, accelerator)
        self._as_tensors, self._rows = transfer_for("torch"), RowCounts(0, 0)

    def rows(self) -> RowCounts:
        return self._rows

    def by_example(self, data: Any, repeats: int) -> Any:
        """The `Trainer` repeats a batch's loss `repeats` times, however many rows that has."""
        is_loss = getattr(data, "shape", None) == (repeats,) and data.is_floating_point()
        if is_loss and data.allclose(data[:1], rtol=0, atol=0, equal_nan=True):
            return data[:1].repeat(self._rows.total)
        return data

    def __iter__(self) -> Iterator[Any]:
        return self._as_the_active_one(self._in_step(self._with_ends(iter(self._loader))))

    def _in_step(self, batches: Iterator[Any]) -> Iterator[Any]:
        latest = None
        while True:
            batch = next(batches, None)
            is_last = batch is None or self.end_of_dataloader
            ranks = wrapping.of_all_ranks((batch is not None, latest is not None, is_last))
            have, had, are_last = zip(*ranks, strict=True)
            if not any(have):
                return
            if not (all(have) or all(had)):
                raise PipelineError(
                    "An evaluation expected a batch on each rank, but there are fewer examples "
                    'than ranks. Write shard(remainder="pad").'
                )
            if batch is None:
                self._rows = self._rows._replace(real=0)
            else:
                rows = super().rows()
                latest = self._as_tensors.start(self._filler.without_mask(batch, rows))
                self._rows = RowCounts(max(1, rows.real), rows.real)
            self.end_of_dataloader = all(are_last)
            yield latest
