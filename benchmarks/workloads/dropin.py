"""`dropin-crops` and `dropin-ready`: one torch `Dataset`, under torch's `DataLoader` and ours."""

import contextlib
import itertools
import random
import re
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import psutil

from benchmarks.harness.checks import require, require_equal
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Figures, Target, Workload
from benchmarks.workloads.images import keep_freed_memory
from benchmarks.workloads.photographs import generate_photographs

SIDE = 224
BATCH = 64
WORKERS = 2
SAMPLES = 200_000  # so that no epoch ends within a trial
READY_TENSORS = 16


class Crops:
    """As torchvision's RandomResizedCrop, RandomHorizontalFlip and ToTensor do it."""

    def __init__(self, paths: list[str]) -> None:
        from PIL import Image

        self._paths, self._open = paths, Image.open

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        choice = np.array([index, *(random.randrange(n) for n in (100, 100, 2))])
        return self.image(choice), choice

    def image(self, choice: np.ndarray) -> Any:
        import torch

        index, left, top, flip = choice.tolist()
        image = self._open(self._paths[index % len(self._paths)]).convert("RGB")
        image = image.resize((SIDE, SIDE), 2, (left, top, left + 330, top + 250))
        pixels = torch.from_numpy(np.array(image.transpose(0) if flip else image))
        return pixels.permute(2, 0, 1).contiguous().float().div(255)


class Ready:
    def __init__(self, _: object) -> None:
        import torch

        self._images = torch.rand(READY_TENSORS, 3, SIDE, SIDE)

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.image(choice := np.array([index])), choice

    def image(self, choice: np.ndarray) -> Any:
        return self._images[int(choice[0]) % READY_TENSORS]


def headrace() -> Any:
    from headrace import DataLoader

    return DataLoader


def torch() -> Any:
    from torch.utils.data import DataLoader

    return DataLoader


def torch_tuned() -> Any:
    keep_freed_memory()
    return torch()


def _megabytes() -> np.ndarray:
    """Of all processes: without shared memory, and with it.

    Its files count whole, since no process maps torch's batches while they are queued.
    """
    private, shared = 0, {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        folder = Path(f"/proc/{process.pid}")
        sizes = dict(re.findall(r"(\w+): +(\d+) kB", (folder / "smaps_rollup").read_text()))
        private += 1024 * (int(sizes["Pss"]) - int(sizes["Pss_Shmem"]))
        for descriptor in (folder / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if str(descriptor.readlink()).startswith(("/dev/shm/", "/memfd:")):
                    status = descriptor.stat()
                    shared[status.st_ino] = 512 * status.st_blocks
    return np.array([private, private + sum(shared.values())]) / 1e6


def measure(contender: tuple[Callable[[], Any], type], paths: Any, seconds: float) -> Figures:
    """The trainer reads a number from each page of a batch, as a copy to a device would."""
    loader_class, dataset = contender[0](), contender[1](paths)
    alone, start = _megabytes(), perf_counter()
    batches = iter(loader_class(dataset, BATCH, shuffle=True, num_workers=WORKERS))
    next(batches)
    first = perf_counter() - start
    rate = steady_rate(batches, 2 * seconds, lambda batch: batch[0].numpy().ravel()[::1024].sum())
    memory = []
    for images, choices in itertools.islice(batches, 9):  # noqa: B007 (the last is checked)
        memory.append(_megabytes() - alone)
    require(len(images) == BATCH, f"a batch of {len(images)} images")
    for image, choice in zip(images, choices.numpy(), strict=True):
        require_equal(image.numpy(), dataset.image(choice).numpy(), f"image {choice[0]}")
    own, whole = np.median(memory, 0)
    others = {"ms to the first batch": 1000 * first, "MB": own, "MB with batches": whole}
    return Figures(rate.rate * BATCH, others)


def _workload(name: str, samples: str, dataset: type, must: float, aim: float) -> Workload[Any]:
    peers = "torch", "torch-tuned"
    return Workload(
        name=name,
        summary=f"One torch Dataset of {samples}, in batches of {BATCH} on {WORKERS} workers. "
        "torch-tuned has glibc keep freed memory. MB is what the loader adds to all processes, "
        "without and with the batches in shared memory.",
        unit="images/s",
        prepare=generate_photographs,
        contenders={
            "headrace": (headrace, dataset),
            "torch": (torch, dataset),
            "torch-tuned": (torch_tuned, dataset),
        },
        measure=measure,
        targets=[
            Target("headrace", peers, must=must, aim=aim, charted=f"DataLoader, {name[7:]}"),
            # Higher is better for a target, so these have torch's figure over ours.
            Target("torch (ms to the first batch)", ("headrace (ms to the first batch)",), 1 / 2),
            Target("torch (MB with batches)", ("headrace (MB with batches)",), 1 / 1.5),
        ],
    )


CROPS = _workload("dropin-crops", "Pillow crops as float tensors", Crops, must=1.05, aim=1.3)
READY = _workload("dropin-ready", "ready float tensors", Ready, must=3, aim=5)
