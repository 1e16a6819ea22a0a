"""Loaders in Hugging Face's `Trainer`, which would put any dataset into a torch `DataLoader`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.core.errors import StateError
from headrace.frameworks.protocols import OwnLoader, Resumable, known_length, unknown_version
from headrace.frameworks.targets import placement_for

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

STATE_FILE = "headrace_state_{rank}.json"

_HOOKS = ("get_resumed_dataloader", "_save_rng_state", "_load_optimizer_and_scheduler")


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Lets a Hugging Face `Trainer` take a `Loader` of batches wherever it takes a dataset.

    Each rank's place in the training data is saved in each checkpoint, and restored from it.
    It comes first among the bases.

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
                        raise unknown_version("transformers", hook, extra="transformers")

    def get_train_dataloader(self) -> Any:
        if _is_loader(self.train_dataset):
            self._headrace_batches = _Batches(self.train_dataset)
            return self._headrace_batches
        return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str) and self.eval_dataset is not None:
            data = self.eval_dataset[data]
        return _Batches(data) if _is_loader(data) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if _is_loader(test_dataset):
            return _Batches(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Batches):
            dataloader.skipped = num_batches  # its state has put it there already
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _save_rng_state(self, output_dir: str) -> None:
        """Unlike a callback, this runs on each rank before the checkpoint is complete."""
        super()._save_rng_state(output_dir)
        if _is_loader(self.train_dataset):
            path = Path(output_dir, STATE_FILE.format(rank=self.args.process_index))
            path.write_text(json.dumps(self.train_dataset.state_dict()))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and _is_loader(self.train_dataset) and not self.args.ignore_data_skip:
            self.train_dataset.load_state_dict(_saved_state(checkpoint, self.args.process_index))
            if (batches := vars(self).get("_headrace_batches")) is not None:
                batches.restored = True


def _saved_state(checkpoint: str, rank: int) -> Any:
    """A new rank gets the first one's. The loader refuses that where it would not be exact."""
    path = Path(checkpoint, STATE_FILE.format(rank=rank))
    if not path.exists():
        path = Path(checkpoint, STATE_FILE.format(rank=0))
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StateError(
            f"Expected the loader's state in {path}, but could not read it: {error}. To resume "
            "without the place in the data, pass ignore_data_skip=True to TrainingArguments."
        ) from None


def _is_loader(data: object) -> bool:
    return isinstance(data, OwnLoader)


class _Batches:
    restored = False
    """Whether the loader has a checkpoint's state, and no epoch has begun since."""

    skipped = 0
    """How many batches of that epoch the `Trainer` takes for done."""

    def __init__(self, loader: Resumable) -> None:
        self._loader = loader
        self._as_tensors = placement_for("torch")

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return map(self._as_tensors.start, self._loader)

    def set_epoch(self, epoch: int) -> None:
        loader, restored, self.restored = self._loader, self.restored, False
        if (length := known_length(loader)) is None:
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
