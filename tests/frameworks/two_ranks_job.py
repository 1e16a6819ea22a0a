"""One of two ranks. Under each trainer, it resumes from within an epoch and from an epoch's end."""

import re
import warnings
from pathlib import Path

import accelerate
import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

import headrace as hr

accelerator = accelerate.Accelerator(cpu=True)
RANK, STEPS = accelerator.process_index, (2, 3, 4)
SHUFFLED = hr.arrays({"ids": np.arange(12)}).shuffle()
INDEXED = SHUFFLED.shard(RANK, 2).batch(2)
STREAM = SHUFFLED.filter(lambda _: True).shuffle(buffer=3).shard(RANK, 2).batch(2)

page = Path(__file__).parents[2].joinpath("docs/frameworks.md").read_text()
recipes = {"lightning": lightning}
for_lightning, for_accelerate = re.findall(
    r"```py\n(.*?)```", page.partition("## Several ranks")[2], re.S
)[:2]
exec(for_lightning, recipes)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch):
        self.seen.append(batch["ids"].tolist())
        return (self.weight * batch["ids"]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def in_lightning(loader, folder, step, *, own_states):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=1
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        callbacks=[saver, recipes["EachRanksLoader"]()] if own_states else [saver],
    )
    trainer.fit(model := Module(), loader, ckpt_path=step and f"{folder}/step={step}.ckpt")
    return model.seen


def in_accelerate(loader, folder, step, *, own_states):
    accelerator, seen = accelerate.Accelerator(cpu=True), []
    if own_states:
        exec(for_accelerate, {"accelerator": accelerator, "loader": loader})
    else:
        accelerator.register_for_checkpointing(loader)
    if step:
        accelerator.load_state(f"{folder}/{step}")
    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        for batch in loader:
            seen.append(batch["ids"].tolist())
            if not step:
                accelerator.save_state(f"{folder}/{len(seen)}")
    return seen


class Network(torch.nn.Linear):
    def forward(self, ids):
        self.seen.append(ids.tolist())
        return {"loss": super().forward(ids.float()).sum()}


def in_trainer(loader, folder, step, *, own_states):
    class Trainer(hr.TrainerMixin, transformers.Trainer):
        pass

    model = Network(2, 1)
    model.seen = []
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_strategy="no" if step else "steps",
        save_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=loader).train(step and f"{folder}/checkpoint-{step}")
    return model.seen


def check(train, dataset, folder, *, own_states, steps=STEPS):
    expected = [batch["ids"].tolist() for epoch in range(2) for batch in dataset.epoch(epoch)]
    for step in (None, *steps):
        with dataset.prefetch(workers=0, to="torch") as loader:
            assert train(loader, folder, step, own_states=own_states) == expected[step:], folder
        dist.barrier()


warnings.filterwarnings("error", "Lightning saves only")
for train in (in_accelerate, in_lightning):
    check(train, INDEXED, f"indexed {train.__name__}", own_states=False)
for train in (in_accelerate, in_trainer, in_lightning):
    check(train, STREAM, f"stream {train.__name__}", own_states=True)

check(in_accelerate, STREAM, "first rank's", own_states=False, steps=())
if RANK:
    with pytest.raises(hr.StateError, match="Each rank needs the state that it saved itself"):
        in_accelerate(STREAM.prefetch(workers=0), "first rank's", 2, own_states=False)
with pytest.warns(UserWarning, match="Lightning saves only the first rank's loader"):
    check(in_lightning, STREAM, "warned", own_states=False, steps=())
print("checked")
