"""Datasets and samplers as torch's users write them. Spawned workers import this module."""

import collections
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

Pair = collections.namedtuple("Pair", "image label")


def worker_id():
    return -1 if get_worker_info() is None else get_worker_info().id


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


class Calling(Dataset):
    def __init__(self, function, length=23):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def nested(i):
    image = torch.full((3, 64, 64), float(i))
    return {
        "pair": Pair(image, i),
        "lists": [np.full(5000, i), (str(i), i / 2, b"raw", True)],
        "odd": collections.OrderedDict(half=image.bfloat16(), scalar=np.int8(i)),
    }


def noisy(i):
    return i, *draws()


class Bulk(Calling):
    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


class Uneven(IterableDataset):
    """Each worker gives its own number of elements."""

    def __init__(self, sizes=(7, 0, 12), function=int):
        self.sizes, self.function = sizes, function

    def __iter__(self):
        worker = max(0, worker_id())
        return (self.function(100 * worker + i) for i in range(self.sizes[worker]))


class CountsPasses(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter([(self.passes, worker_id(), i, *draws()) for i in range(4)])


class Resumable(IterableDataset):
    """Its state is its own. What it has skipped would show if it were run again."""

    def __init__(self):
        self.next = self.passes = 0

    def __iter__(self):
        while self.next < 5 + worker_id():
            self.next += 1
            yield (self.passes, worker_id(), self.next, *draws())
        self.next, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"next": self.next, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class ResumableIterator:
    def __init__(self, stop):
        self.next, self.stop = 0, stop

    def __iter__(self):
        return self

    def __next__(self):
        if self.next >= self.stop:
            raise StopIteration
        self.next += 1
        return self.next - 1

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class StartsOver(IterableDataset):
    """It is its own iterator."""

    def __iter__(self):
        self.left = list(range(7))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class WithResumableIterator(IterableDataset):
    def __iter__(self):
        return ResumableIterator(7 + worker_id())


class ResumableSampler(Sampler):
    def __iter__(self):
        return ResumableIterator(23)


class CountsEpochs(Sampler):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(23).tolist())


class ShufflesInPlace(Sampler):
    calls = 0

    def __init__(self):
        self.indices = list(range(23))

    def __iter__(self):
        random.Random(self.calls).shuffle(self.indices)
        self.calls = self.calls + 1
        return iter(self.indices)


class RewindsItself(Sampler):
    next = 0

    def __iter__(self):
        while self.next < 23:
            self.next += 1
            yield self.next - 1
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class LazyBatches(Sampler):
    """It draws each batch from a global generator when that is asked for."""

    def __iter__(self):
        for size in (3, 1, 4, 1, 5, 9, 2, 6):
            yield torch.randint(23, (size,)).tolist()


class OwnGenerator(Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return index, self.rng.random()

    rng = np.random.default_rng(0)


def seed_the_dataset(_):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


class Fatal:
    """Kills its worker at `fatal`, the first `times` times."""

    def __init__(self, folder, fatal, times=1):
        self.log, self.fatal, self.times = Path(folder, "deaths"), fatal, times
        self.log.write_text("")

    def __call__(self, i):
        if i == self.fatal and len(self.log.read_text()) < self.times:
            self.log.write_text(self.log.read_text() + "x")
            os.kill(os.getpid(), signal.SIGKILL)
        return noisy(i)


def slow_first(i):
    time.sleep(0.5 * (i == 0))
    return i


def count_in(value, queue, worker):
    with value.get_lock():
        value.value += 1
    queue.put(worker)
