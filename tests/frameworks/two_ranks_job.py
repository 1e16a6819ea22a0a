"""One of two ranks. Each trainer resumes with no recipe, and evaluates each example once."""

import warnings

import accelerate
import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_datasets as made
import transformers

import headrace as hr

warnings.simplefilter("ignore")
accelerator = accelerate.Accelerator(cpu=True)
RANK = accelerator.process_index
ROWS = hr.arrays({"ids": np.arange(12)}).shuffle()


def own_stream():
    """Nothing but this function tells the ranks apart."""
    return ({"ids": 100 * RANK + i} for i in range(6))


def noisy(i):
    return {"ids": i + 100 * int(torch.randint(99, ()))}


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"ids": i} for i in range(12))


LOADERS = {
    "indexed": lambda: ROWS.shard(RANK, 2).batch(2).prefetch(workers=0, to="torch"),
    "stream": lambda: (
        hr.generate(own_stream).shuffle(buffer=3).batch(2).prefetch(workers=0, to="torch")
    ),
    "DataLoader": lambda: hr.DataLoader(made.Calling(noisy, 12), 2, shuffle=True, num_workers=1),
}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch):
        assert hasattr(self.trainer.train_dataloader, "stats")
        self.seen.append(batch["ids"].tolist())
        return (self.weight * batch["ids"]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


def in_lightning(loader, folder, step):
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
        enable_model_summary=False,
        enable_checkpointing=not step,
        callbacks=[] if step else [saver],
    )
    trainer.fit(model := Module(), loader, ckpt_path=step and f"{folder}/step={step}.ckpt")
    return model.seen


def in_fabric(loader, folder, step):
    fabric, seen = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp"), []
    fabric.launch()
    state = {"loader": fabric.setup_dataloaders(loader), "epoch": 0}
    if step:
        fabric.load(f"{folder}/{step}", state)
    for state["epoch"] in range(state["epoch"], 2):  # noqa: B020
        for batch in state["loader"]:
            seen.append(batch["ids"].tolist())
            if not step:
                fabric.save(f"{folder}/{len(seen)}", state)
    return seen


def in_accelerate(loader, folder, step):
    accelerator, seen = accelerate.Accelerator(cpu=True), []
    loader = accelerator.prepare(loader)
    accelerator.register_for_checkpointing(loader)
    if step:
        accelerator.load_state(f"{folder}/{step}")
    for _ in range(loader.epoch, 2):
        for batch in loader:
            seen.append(batch["ids"].tolist())
            if not step:
                accelerator.save_state(f"{folder}/{len(seen)}")
    return seen


class Network(torch.nn.Linear):
    def forward(self, ids, labels=None):
        self.seen.append(ids.tolist())
        return {
            "loss": ids.float().mean() + 0 * self.bias.sum() + 0 * self.weight.sum(),
            "ids": ids,
        }


class Trainer(hr.TrainerMixin, transformers.Trainer):
    pass


def trainer_in(folder, *, saves=False, **options):
    model = Network(2, 1)
    model.seen = []
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_strategy="steps" if saves else "no",
        save_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    return Trainer(model, arguments, **options)


def in_trainer(loader, folder, step):
    trainer = trainer_in(folder, saves=not step, train_dataset=loader)
    trainer.train(step and f"{folder}/checkpoint-{step}")
    return trainer.model.seen


def check_resumes(train, kind):
    folder, whole = f"{kind} {train.__name__}", None
    for step in (None, 2, 3, 4):
        torch.manual_seed(step or 0)
        seen = train(LOADERS[kind](), folder, step)
        whole = whole or seen
        assert len(whole) == 6, (folder, whole)
        assert seen == whole[step:], (folder, step, seen, whole)
        dist.barrier()
    ranks = accelerate.utils.gather_object([whole[:3]])
    assert len(set(np.ravel(ranks) % (1000 if kind == "stream" else 100))) == 12, folder


def check_a_dispatched_stream():
    def run(checkpoint=None):
        accelerator, seen = accelerate.Accelerator(cpu=True), []
        loader = accelerator.prepare(hr.DataLoader(Rows(), 2))
        accelerator.register_for_checkpointing(loader)
        if checkpoint:
            accelerator.load_state(checkpoint)
        for batch in loader:
            seen.append(batch["ids"].tolist())
            if len(seen) == 1 and not checkpoint:
                accelerator.save_state("dispatched")
        dist.barrier()
        return seen

    assert run()[1:] == run("dispatched") != []


def check_another_ranks_state():
    loader = LOADERS["stream"]()
    batches = iter(loader)
    next(batches), next(batches)
    [first, _] = accelerate.utils.gather_object([loader.state_dict()])
    if RANK:
        with pytest.raises(hr.StateError, match="saved by rank 0, but this is rank 1"):
            loader.load_state_dict(first)


def evaluations(count):
    rows = hr.arrays({"ids": np.arange(count), "labels": np.arange(count)})
    stream = rows.filter(len)
    return {
        "padded": rows.shard(RANK, 2, remainder="pad").batch(4),
        "masked": stream.shard(RANK, 2, remainder="pad").batch(4, mask="valid"),
        "whole batches": rows.batch(4).shard(RANK, 2, remainder="pad"),
        "unequal": stream.shard(RANK, 2, remainder="keep").batch(4),
    }


def check_evaluations():
    trainer = trainer_in("evaluation")
    for count in (8, 9, 11):
        for name, dataset in evaluations(count).items():
            got = trainer.predict(dataset.prefetch(workers=0))
            assert got.predictions.tolist() == got.label_ids.tolist() == list(range(count)), name
            assert got.metrics["test_loss"] == pytest.approx((count - 1) / 2), name
            if name != "unequal":
                accelerator, ids, names = accelerate.Accelerator(cpu=True), [], []
                for batch in accelerator.prepare(dataset.prefetch(workers=0, to="torch")):
                    ids += accelerator.gather_for_metrics(batch["ids"]).tolist()
                    names += accelerator.gather_for_metrics(list(map(str, batch["ids"].tolist())))
                assert ids == list(map(int, names)) == list(range(count)), name
    rows = [{"ids": i, "labels": i} for i in range(9)]
    assert trainer.predict(hr.DataLoader(rows, 4)).predictions.tolist() == list(range(9))


def schedule_of(loader):
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
    optimizer, steps, rates = torch.optim.SGD(model.parameters(), 1.0), len(loader), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: max(0, 1 - k / steps))
    optimizer, loader, schedule = accelerator.prepare(optimizer, loader, schedule)
    for _ in loader:
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    return rates


sharded = hr.range(16).shard(RANK, 2).batch(2).prefetch(workers=0)
for loader in (sharded, hr.DataLoader(range(16), 2), torch.utils.data.DataLoader(range(16), 2)):
    assert schedule_of(loader) == [1, 0.75, 0.5, 0.25]
check_evaluations()
check_another_ranks_state()
check_a_dispatched_stream()
for train in (in_accelerate, in_trainer, in_fabric, in_lightning):
    for kind in LOADERS:
        check_resumes(train, kind)
print("checked")
