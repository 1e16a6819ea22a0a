"""One rank of a job. It trains a pipeline and then the example, each unbroken and with a kill."""

import itertools
import os
import runpy
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import headrace as hr

RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
SAVED_AT, KILLED_AT = 10, 13


class Noisy:
    def __len__(self):
        return 64

    def __getitem__(self, i):
        x = np.random.normal(size=4).astype("f4")
        return x, x.sum(keepdims=True) + np.float32(i / 640)


def train(name):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    batches = hr.source(Noisy(), seed=0).shuffle().shard().batch(4)
    loader, losses = batches.prefetch(workers=1 + ATTEMPT, to="torch"), []
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if name == "resumed":
        for part, state in torch.load("checkpoint.pt").items():
            parts[part].load_state_dict(state)
    for epoch in range(loader.epoch, 3):
        loader.set_epoch(epoch)
        for x, y in loader:
            loss = torch.nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if (name, RANK, len(losses)) == ("killed", 0, SAVED_AT):
                torch.save({key: part.state_dict() for key, part in parts.items()}, "checkpoint.pt")
            if (name, RANK, len(losses)) == ("killed", 1, KILLED_AT):
                os.kill(os.getpid(), signal.SIGKILL)
    torch.save({"weights": model.state_dict(), "losses": losses}, f"{name}-{RANK}.pt")


store = Path(f"store-{ATTEMPT}").absolute().as_uri()
dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=2)
example = runpy.run_path(Path(__file__).parents[2] / "examples" / "resumable_training.py")["train"]
if ATTEMPT == 0:
    train("whole")
    train("killed")
elif ATTEMPT == 1:
    train("resumed")
    example("whole")
    steps = itertools.count(1)
    register_optimizer_step_post_hook(
        lambda *_: (RANK, next(steps)) == (1, 25) and os.kill(os.getpid(), signal.SIGKILL)
    )
example("killed")
dist.barrier()
dist.destroy_process_group()
