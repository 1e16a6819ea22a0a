"""Trains a small classifier with `hr.DataLoader`. Kill it at any time, and run it again.

    python examples/resumable_training.py [FOLDER]
    torchrun --nproc-per-node=2 examples/resumable_training.py [FOLDER]

It goes on from the checkpoint in FOLDER, and ends with the weights of an unbroken run.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from headrace import DataLoader  # was: from torch.utils.data import DataLoader

EPOCHS = 3
STEPS_BETWEEN_CHECKPOINTS = 10


class Stripes(torch.utils.data.Dataset):
    """Images with one bright row or column, under noise that is new each time."""

    def __len__(self):
        return 512

    def __getitem__(self, index):
        image, is_upright = torch.zeros(1, 12, 12), index % 2
        image[0, index // 2 % 12] = 2
        return (image.mT if is_upright else image) + torch.randn(1, 12, 12), is_upright


def save(path, shared, loader):
    """Each rank has a place of its own in the data, so all take part."""
    places = [loader.state_dict()]
    if dist.is_initialized():
        own, places = places[0], [None] * dist.get_world_size()
        dist.all_gather_object(places, own)
    if not dist.is_initialized() or dist.get_rank() == 0:
        partial = path.with_suffix(".partial")
        torch.save({**shared, "places": places}, partial)
        partial.replace(path)  # A kill while writing must not spoil the checkpoint before.


def train(folder):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(800, 2)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    dataset = Stripes()
    sampler = torch.utils.data.DistributedSampler(dataset, ranks, rank)
    loader = DataLoader(dataset, batch_size=16, sampler=sampler, num_workers=1)

    path, step = Path(folder, "checkpoint.pt"), 0
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["places"][rank])  # It restores dropout's generator too.
        step = saved["step"]
        print(f"Rank {rank} goes on after step {step}.")

    def checkpoint():
        shared = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        save(path, shared, loader)

    forward = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    for epoch in range(loader.epoch, EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            loss = nn.functional.cross_entropy(forward(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % STEPS_BETWEEN_CHECKPOINTS == 0:
                checkpoint()
                if rank == 0:
                    print(f"Epoch {epoch}, step {step}: the loss is {loss.item():.3f}.")
    checkpoint()


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(sys.argv[1] if len(sys.argv) > 1 else "stripes")
    if dist.is_initialized():
        dist.destroy_process_group()
