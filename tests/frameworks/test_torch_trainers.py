"""PyTorch, Lightning, Accelerate and Hugging Face's Trainer: they learn, and resume exactly."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from series_job import windows

import headrace as hr

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")

torch = pytest.importorskip("torch")
import torch_datasets as made  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch")

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def frugal():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gc.freeze()  # the Trainer collects garbage, which takes long with all these modules loaded
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def lightning():
    return pytest.importorskip("lightning")


class Lstm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(130, 8, batch_first=True)
        self.head = torch.nn.Linear(8, 1)

    def forward(self, x, y):
        return torch.nn.functional.binary_cross_entropy_with_logits(self.head(self.lstm(x)[0]), y)


def test_an_lstm_learns_in_pytorch(tmp_path):
    model, losses = Lstm(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    with windows(tmp_path).prefetch(to="torch", workers=1) as loader:
        for _ in range(3):
            for x, y in loader:
                losses.append(model(x, y))
                optimizer.zero_grad()
                losses[-1].backward()
                optimizer.step()
    assert len(losses) == 60
    assert sum(losses[-20:]) < sum(losses[:20]) / 2


def quiet(lightning, **options):
    off = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    return lightning.Trainer(accelerator="cpu", **{**dict.fromkeys(off, False), **options})


def test_an_lstm_learns_in_lightning(lightning, tmp_path):
    losses = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.lstm = Lstm()

        def training_step(self, batch):
            losses.append(self.lstm(*batch))
            return losses[-1]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    with windows(tmp_path).prefetch(to="torch", workers=1) as loader:
        quiet(lightning, max_epochs=3).fit(Model(), loader)
    assert len(losses) == 60
    assert sum(losses[-20:]) < sum(losses[:20]) / 2


SHUFFLED = hr.range(6).shuffle()
KINDS = {
    "indexed": SHUFFLED.batch(2),
    "stream": SHUFFLED.filter(lambda _: True).batch(2),
    "endless": SHUFFLED.repeat().batch(2),
}


def three_epochs(dataset):
    return [batch.tolist() for epoch in range(3) for batch in dataset.epoch(epoch).take(3)]


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("end", [{"max_epochs": 3}, {"max_steps": 9}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_lightning_resumes_from_every_checkpoint(lightning, kind, end, validates, tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))
            self.seen, self.saved = [], []

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return (self.weight * batch).sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

        def save(self, *_):
            if self.global_step in self.saves_at:
                path = tmp_path / f"{len(list(tmp_path.iterdir()))}.ckpt"
                self.trainer.save_checkpoint(path)
                self.saved.append((self.global_step, path))

        on_train_batch_end = on_train_epoch_end = on_validation_end = on_train_end = save

    def fit(checkpoint=None, saves_at=(), end=end):
        model, limit = Model(), 3 if kind == "endless" else None
        model.saves_at = saves_at
        checks = hr.range(2).batch(1).prefetch(workers=0) if validates else None
        with KINDS[kind].prefetch(mode="thread", workers=1, to="torch") as loader:
            trainer = quiet(lightning, limit_train_batches=limit, **end)
            trainer.fit(model, loader, checks, ckpt_path=checkpoint)
        return model

    expected, whole = three_epochs(KINDS[kind]), fit(saves_at=(3, 4))
    assert whole.seen == expected
    assert len(whole.saved) == 3 + validates
    for step, checkpoint in whole.saved:
        # Twice over, since a resume at an epoch's end can put Lightning's count of epochs out.
        resumed = fit(checkpoint, saves_at=(5, 6) if step == 3 and not validates else ())
        assert resumed.seen == expected[step:]
        for later, second in resumed.saved:
            assert fit(second).seen == expected[later:]
    if "max_steps" in end:  # a run that has ended, within an epoch, is made longer
        assert fit(fit(None, [4], {"max_steps": 4}).saved[-1][1]).seen == expected[4:]


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_lightning_resumes_after_a_last_batch_with_a_new_loader_each_epoch(
    lightning, kind, tmp_path
):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

        def train_dataloader(self):
            return KINDS[kind].prefetch(workers=0, to="torch")

        def training_step(self, batch, batch_idx):
            self.seen.append((batch_idx, batch.tolist()))
            return (self.weight * batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

        def on_train_batch_end(self, *_):
            if self.global_step == 3:
                self.trainer.save_checkpoint(tmp_path / "last.ckpt")

    expected = list(zip(3 * [0, 1, 2], three_epochs(KINDS[kind]), strict=True))
    for checkpoint, step in ((None, 0), (tmp_path / "last.ckpt", 3)):
        trainer = quiet(lightning, max_epochs=3, reload_dataloaders_every_n_epochs=1)
        trainer.fit(model := Model(), ckpt_path=checkpoint)
        assert model.seen == expected[step:]


def recorder(lightning, folder=None):
    """A module that notes its batches, and saves a checkpoint after each step and each epoch."""

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.lr = torch.nn.Parameter(torch.zeros(1)), 0.1
            self.seen, self.saved = [], []

        def training_step(self, batch):
            self.seen.append(repr(batch))
            return self.weight.square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

        def save(self, *_):
            if folder is not None:
                self.trainer.save_checkpoint(path := folder / f"{len(self.saved)}.ckpt")
                self.saved.append((self.global_step, path))

        on_train_batch_end = on_train_epoch_end = on_train_end = save

    return Model()


def inline(dataset):
    return dataset.prefetch(workers=0, to="torch")


def numbers(length):
    return made.Calling(made.noisy, length)


MORE_LOADERS = {
    "unequal": lambda: [inline(hr.range(n).shuffle().batch(2)) for n in (4, 10)],
    "unequal streams": lambda: [inline(hr.range(n).shuffle(buffer=3).filter(bool)) for n in (3, 6)],
    "a DataLoader": lambda: hr.DataLoader(numbers(6), 2, shuffle=True),
    "a DataLoader with workers": lambda: hr.DataLoader(numbers(6), 2, True, num_workers=1),
    "a DataLoader of a stream": lambda: hr.DataLoader(
        made.Uneven((4, 2), made.noisy), 2, num_workers=2
    ),
    "a DataLoader of a rank": lambda: hr.DataLoader(
        numbers(6), sampler=torch.utils.data.DistributedSampler(range(6), 2, 0)
    ),
}


@pytest.mark.parametrize("kind", MORE_LOADERS)
def test_lightning_resumes_other_loaders_from_every_checkpoint(lightning, kind, tmp_path):
    quiet(lightning, max_epochs=2).fit(whole := recorder(lightning, tmp_path), MORE_LOADERS[kind]())
    assert whole.seen[: len(whole.seen) // 2] != whole.seen[len(whole.seen) // 2 :]
    for step, checkpoint in whole.saved[:-3]:
        trainer = quiet(lightning, max_epochs=2)
        trainer.fit(resumed := recorder(lightning), MORE_LOADERS[kind](), ckpt_path=checkpoint)
        assert resumed.seen == whole.seen[step:], checkpoint.name


def test_lightning_resumes_a_data_loader_before_a_validation(lightning, tmp_path):
    def fit(model, checkpoint=None):
        model.validation_step = lambda batch: None
        loaders = MORE_LOADERS["a DataLoader with workers"](), hr.DataLoader(range(2))
        quiet(lightning, max_epochs=2).fit(model, *loaders, ckpt_path=checkpoint)
        return model

    whole = fit(recorder(lightning, tmp_path))
    assert fit(recorder(lightning), whole.saved[2][1]).seen == whole.seen[3:]


def test_a_state_from_after_fabrics_loop_starts_the_next_epoch(lightning, tmp_path):
    fabric = lightning.Fabric(accelerator="cpu")
    first, second = (fabric.setup_dataloaders(inline(KINDS["indexed"])) for _ in "ab")
    seen = [batch.tolist() for _ in range(2) for batch in first]
    fabric.save(tmp_path / "last.ckpt", {"data": first})
    fabric.load(tmp_path / "last.ckpt", {"data": second})
    assert seen + [batch.tolist() for batch in second] == three_epochs(KINDS["indexed"])


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_lightning_overfits_the_same_batch(lightning, kind):
    quiet(lightning, max_epochs=3, overfit_batches=1).fit(
        model := recorder(lightning), inline(KINDS[kind])
    )
    assert model.seen == 3 * model.seen[:1] != []


def test_a_loader_serves_one_lightning_call_after_another(lightning, tmp_path):
    model, loader = recorder(lightning), inline(KINDS["indexed"])
    trainer = quiet(lightning, max_epochs=3, default_root_dir=tmp_path)
    lightning.pytorch.tuner.Tuner(trainer).lr_find(model, loader, num_training=4, update_attr=False)
    model.seen.clear()
    trainer.fit(model, loader)
    assert model.seen == [repr(torch.tensor(each)) for each in three_epochs(KINDS["indexed"])]
    model.predict_step = lambda batch: batch.tolist()
    assert trainer.predict(model, inline(hr.range(3).batch(2))) == [[0, 1], [2]]
    assert trainer.predict(model, hr.DataLoader(range(3), 2)) == [[0, 1], [2]]
    assert type(trainer.predict_dataloaders) is hr.DataLoader


def test_accelerate_keeps_a_data_loader_ours():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True)
    ours, theirs = (kind(range(6), 2) for kind in (hr.DataLoader, torch.utils.data.DataLoader))
    prepared = accelerator.prepare(ours)
    assert [batch.tolist() for batch in prepared] == [[0, 1], [2, 3], [4, 5]]
    assert prepared.stats().stages[0].elements_out == 3
    for loader in (prepared, ours):
        rest = accelerate.skip_first_batches(loader, 2)
        assert isinstance(rest, hr.DataLoader)
        assert [batch.tolist() for batch in rest] == [[4, 5]]
    assert type(accelerator.prepare(theirs).base_dataloader) is torch.utils.data.DataLoader


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_accelerate_ends_its_accumulation_with_the_epoch(kind):
    accelerate = pytest.importorskip("accelerate")
    accelerator, syncs = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), []
    loader = accelerator.prepare(inline(KINDS[kind]))
    next(iter(loader))
    for taken, _ in enumerate(loader, 1):
        assert (loader.epoch, loader.state_dict()["taken"]) == (0, taken)
        with accelerator.accumulate():
            syncs.append(accelerator.sync_gradients)
    assert syncs == [False, True, True]


@pytest.mark.parametrize("mask", [None, "valid"])
def test_the_trainer_weighs_a_short_last_batch_by_its_rows(mask, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Mean(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": x.mean() + 0 * self.bias.sum(), "logits": x}

    x = np.arange(9.0)
    arguments = transformers.TrainingArguments(
        tmp_path, num_train_epochs=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    loader = hr.arrays({"x": x, "labels": x}).batch(4, mask=mask).prefetch(workers=0)
    kind = type("Trainer", (hr.TrainerMixin, transformers.Trainer), {})
    trainer = kind(Mean(1, 1), arguments, train_dataset=loader)
    assert trainer.train().training_loss == pytest.approx((1.5 + 5.5 + 8) / 3)
    got = trainer.predict(loader)
    assert (got.metrics["test_loss"], got.predictions.tolist()) == (4.0, x.tolist())


def test_versions_without_the_internals_are_refused(lightning, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.delattr(transformers.Trainer, "_save_rng_state")
    with pytest.raises(hr.PipelineError, match="expected transformers to have _save_rng_state"):
        type("Trainer", (hr.TrainerMixin, transformers.Trainer), {})

    monkeypatch.delattr("lightning.pytorch.loops.fit_loop._FitLoop.restarted_mid_epoch")
    with pytest.raises(hr.PipelineError, match=f"restarted_mid_epoch.*{lightning.__version__}"):
        quiet(lightning).fit(recorder(lightning), SHUFFLED.prefetch(workers=0))


def test_the_sampler_sets_the_epoch():
    with SHUFFLED.prefetch(workers=0) as loader:
        loader.sampler.set_epoch(4)
        assert list(loader) == list(SHUFFLED.epoch(4))


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_accelerate_resumes_from_every_checkpoint(kind, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def train(checkpoint=None):
        accelerator, seen = accelerate.Accelerator(cpu=True), []
        loader = KINDS[kind].prefetch(workers=0, to=accelerator.device)
        model, loader = accelerator.prepare(torch.nn.Linear(2, 1), loader)
        accelerator.register_for_checkpointing(loader)
        if checkpoint:
            accelerator.load_state(checkpoint)
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            for batch in loader:
                accelerator.backward(model(batch.float()).sum())
                seen.append(batch.tolist())
                if not checkpoint:
                    accelerator.save_state(tmp_path / str(len(seen)))
        return seen

    expected = three_epochs(KINDS[kind])
    assert train() == expected
    for step in range(1, 10):
        assert train(tmp_path / str(step)) == expected[step:]


@pytest.mark.parametrize(("kind", "accumulated"), [("indexed", 1), ("stream", 1), ("stream", 2)])
def test_hugging_face_trainer_resumes_to_the_same_weights(kind, accumulated, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Trainer(hr.TrainerMixin, transformers.Trainer):
        def training_step(self, model, inputs, *others):
            self.seen.append(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *others)

    def as_text(batch):
        tokens = (batch[:, None] + np.arange(4)) % 8
        return {"input_ids": tokens, "labels": tokens}

    steps, per_epoch = {1: (9, 3), 2: (6, 2)}[accumulated]

    def train(name, checkpoint=None, accumulated=accumulated):
        torch.manual_seed(0)
        sizes = {"vocab_size": 8, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        arguments = transformers.TrainingArguments(
            tmp_path / name,
            max_steps=steps,
            gradient_accumulation_steps=accumulated,
            learning_rate=0.03,
            save_strategy="no" if checkpoint else "steps",
            save_steps=1,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        texts = KINDS[kind].map(as_text)
        trainer = Trainer(
            transformers.GPT2LMHeadModel(config),
            arguments,
            train_dataset=texts.prefetch(workers=0),
            eval_dataset={"held": texts.prefetch(workers=0)},
        )
        trainer.seen = []
        if kind == "indexed":
            next(iter(trainer.train_dataset))  # a look at a batch must not shift the epochs
        trainer.train(checkpoint and str(tmp_path / "whole" / f"checkpoint-{checkpoint}"))
        return trainer

    expected, whole = three_epochs(KINDS[kind]), train("whole")
    assert whole.seen == expected
    assert whole.evaluate()["eval_held_loss"] < np.log(8) - 0.1
    assert whole.predict(whole.eval_dataset["held"]).predictions.shape == (6, 4, 8)
    for step in (1, per_epoch, per_epoch + 1):
        resumed = train("resumed", step)
        assert (
            resumed.seen == expected[3 * (step // per_epoch) + accumulated * (step % per_epoch) :]
        )
        weights = resumed.model.state_dict(), whole.model.state_dict()
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    if kind == "indexed":
        with pytest.raises(hr.StateError, match=r"after 2 batches of epoch 0.*after 1 of epoch 0"):
            train("resumed", 1, accumulated=2)
    (tmp_path / "whole/checkpoint-1/headrace_state_0.json").unlink()
    with pytest.raises(hr.StateError, match="ignore_data_skip"):
        train("resumed", 1)
    with pytest.raises(TypeError, match="Put it first"):
        type("Late", (transformers.Trainer, hr.TrainerMixin), {})


def torchrun(script, folder, *, restarts):
    options = "--nproc-per-node=2 --rdzv-backend=c10d --local-addr=127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", f"--max-restarts={restarts}"]
    done = subprocess.run(
        [*command, *options.split(), "--rdzv-endpoint=127.0.0.1:0", HERE / script],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(300)
def test_each_trainer_resumes_and_evaluates_on_two_ranks(tmp_path):
    assert torchrun("two_ranks_job.py", tmp_path, restarts=0).count("checked") == 2


@pytest.mark.timeout(300)
def test_a_killed_torchrun_job_resumes_to_the_same_weights(tmp_path):
    assert "Rank 1 goes on after step 20" in torchrun("torchrun_job.py", tmp_path, restarts=2)
    whole, resumed = (torch.load(tmp_path / n / "checkpoint.pt") for n in ("whole", "killed"))
    assert whole["step"] == resumed["step"] == 48
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)
    for rank in range(2):
        whole, resumed = (torch.load(tmp_path / f"{n}-{rank}.pt") for n in ("whole", "resumed"))
        assert (len(whole["losses"]), len(resumed["losses"])) == (24, 14)
        assert resumed["losses"] == whole["losses"][10:]
        assert sum(whole["losses"][-4:]) < sum(whole["losses"][:4]) / 2
        torch.testing.assert_close(resumed["weights"], whole["weights"], rtol=0, atol=0)
