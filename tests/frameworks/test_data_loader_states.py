"""`hr.DataLoader` goes on from a state exactly, or refuses."""

import io
import json
import time
from pathlib import Path

import pytest

import headrace as hr

torch = pytest.importorskip("torch")
import torch_datasets as made  # noqa: E402
from test_data_loader import WORKERS, seed_all, seeded, with_workers  # noqa: E402
from torch.utils import data  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

NOISY = made.Calling(made.noisy)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "data-loader-states-v1.json"

PROGRAMS = {
    "shuffled": lambda: dict(dataset=NOISY, shuffle=True),
    "a generator": lambda: dict(dataset=NOISY, shuffle=True, generator=seeded()),
    "weights": lambda: dict(dataset=NOISY, sampler=data.WeightedRandomSampler(range(23), 20)),
    "a sampler that counts": lambda: dict(dataset=NOISY, sampler=made.CountsEpochs()),
    "a sampler with a state": lambda: dict(dataset=NOISY, sampler=made.ResumableSampler()),
    "a sampler that shuffles itself": lambda: dict(dataset=NOISY, sampler=made.ShufflesInPlace()),
    "a sampler that rewinds": lambda: dict(dataset=NOISY, sampler=made.RewindsItself()),
    "a stream that counts": lambda: dict(dataset=made.CountsPasses(), batch_size=2),
    "a generator in the dataset": lambda: dict(
        dataset=made.OwnGenerator(), worker_init_fn=made.seed_the_dataset
    ),
    "a stream": lambda: dict(dataset=made.Uneven(function=made.noisy)),
    "a stream with a state": lambda: dict(dataset=made.Resumable(), batch_size=2),
    "rare snapshots": lambda: dict(
        dataset=made.Resumable(), batch_size=1, snapshot_every_n_steps=3
    ),
    "an iterator with a state": lambda: dict(dataset=made.WithResumableIterator()),
}


def build(program, **options):
    arguments = {"batch_size": 4, "collate_fn": list} | PROGRAMS[program]()
    if isinstance(arguments["dataset"], made.OwnGenerator):
        arguments["dataset"].rng = made.np.random.default_rng(0)
    return hr.DataLoader(**arguments, **options)


def run(loader, epochs):
    """What comes, with None for each epoch's end, and the state after each of those."""
    for _ in range(epochs):
        for batch in loader:
            yield batch, json.dumps(loader.state_dict())
        yield None, json.dumps(loader.state_dict())


@pytest.mark.parametrize(("program", "workers"), with_workers(PROGRAMS))
def test_it_goes_on_from_any_place_into_the_next_epochs(program, workers):
    seed_all()
    loader = build(program, **WORKERS[workers])
    first = json.dumps(loader.state_dict())
    epochs = 2 if workers == "three" else 3  # Those workers carry nothing between epochs.
    batches, states = zip(*run(loader, epochs), strict=True)
    end = batches.index(None)
    places = range(len(batches)) if workers == "none" else (1, end, end + 1, end + 3)
    for taken in places:
        seed_all(99)
        loader = build(program, **WORKERS[workers])
        loader.load_state_dict(json.loads([first, *states][taken]))
        again = loader.state_dict()
        rest = run(loader, epochs - batches[:taken].count(None))
        assert tuple(batch for batch, _ in rest) == batches[taken:], taken
        assert again == json.loads([first, *states][taken])


def test_a_state_of_a_resumed_loader_goes_on_too():
    for program in ("shuffled", "a stream", "a sampler with a state"):
        seed_all()
        state = build(program).state_dict()
        expected, got = list(build(program, num_workers=2))[:3], []
        for _ in expected:
            loader = build(program, num_workers=2)
            loader.load_state_dict(state)
            got.append(next(iter(loader)))
            state = loader.state_dict()
        assert got == expected


def test_a_map_style_dataset_goes_on_with_other_workers():
    seed_all()
    batches, states = zip(*run(build("shuffled", num_workers=3), 1), strict=True)
    for workers in (1, 0):
        loader = build("shuffled", num_workers=workers)
        loader.load_state_dict(json.loads(states[1]))
        rest, width = list(loader), 4 if workers else 1  # With none, the caller's generators draw.
        assert [[row[:width] for row in each] for each in rest] == [
            [row[:width] for row in each] for each in batches[2:-1]
        ]


def test_batches_out_of_order_are_neither_lost_nor_repeated():
    for dataset in (made.Calling(made.slow_first, 12), made.Uneven((6, 6), made.slow_first)):
        first, second = (hr.DataLoader(dataset, None, num_workers=2, in_order=False) for _ in "ab")
        batches = iter(first)
        taken = [next(batches) for _ in range(4)]
        second.load_state_dict(first.state_dict())
        assert sorted(taken + list(second)) == sorted(taken + list(batches))


def test_a_state_loads_with_torchs_safe_loader():
    loader = build("a stream with a state", num_workers=2)
    batches = iter(loader)
    next(batches)
    torch.save(loader.state_dict(), file := io.BytesIO())
    other = build("a stream with a state", num_workers=2)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert list(other) == list(batches)


def test_a_look_is_no_epoch_and_does_not_use_up_a_state():
    loader = build("shuffled")
    next(iter(loader))
    batches = iter(loader)
    next(batches), next(batches)
    state, rest = loader.state_dict(), list(batches)
    loader.load_state_dict(state)
    next(iter(loader))
    assert (state["epoch"], list(loader), loader.epoch) == (0, rest, 1)


def test_an_iterator_that_is_kept_follows_a_loaded_state():
    batches = iter(loader := build("shuffled", num_workers=1))
    next(batches)
    state, second, _ = loader.state_dict(), next(batches), next(batches)
    loader.load_state_dict(state)
    assert next(batches) == second


def test_set_epoch_after_a_load_reaches_persistent_workers():
    class Epochs(data.IterableDataset):
        epoch = 0

        def __iter__(self):
            return iter([(self.epoch, *made.draws())])

    def read(loader, epoch):
        loader.dataset.epoch = epoch
        return list(loader)

    first, second = (hr.DataLoader(Epochs(), None, **WORKERS["persistent"]) for _ in "ab")
    read(first, 0), read(first, 1)
    state, expected = first.state_dict(), read(first, 2)
    second.load_state_dict(state)
    assert read(second, 2) == expected


def test_a_shuffled_hugging_face_stream_loses_nothing():
    table = pytest.importorskip("datasets").Dataset.from_dict({"id": range(32)})
    stream = table.to_iterable_dataset(2).shuffle(seed=1, buffer_size=8)
    for make in (
        lambda: hr.DataLoader(stream, None, num_workers=2),
        lambda: hr.source(stream).prefetch(workers=0),
    ):
        batches = iter(loader := make())
        assert len([next(batches) for _ in range(5)]) == 5
        (other := make()).load_state_dict(loader.state_dict())
        assert list(other) == list(batches)


def after_two(loader):
    batches = iter(loader)
    next(batches), torch.rand(1), next(batches)
    return loader.state_dict()


@pytest.mark.parametrize("workers", [0, 1])
def test_what_comes_another_way_is_refused(workers):
    for arguments in (
        {"dataset": made.Uneven(function=lambda _: time.time())},
        {"dataset": NOISY, "batch_sampler": made.LazyBatches()},
    ):
        loader = hr.DataLoader(**arguments, num_workers=workers)
        loader.load_state_dict(after_two(loader))
        with pytest.raises(hr.StateError, match=r"repeated and others lost.*state_dict"):
            list(loader)


def test_a_state_that_does_not_fit_changes_nothing():
    state = after_two(build("a stream", num_workers=2))
    wrong = {
        "num_workers was 2, but this one's is 1": (build("a stream", num_workers=1), state),
        "kind of dataset": (build("shuffled", num_workers=2), state),
        "batch_size was 4": (hr.DataLoader(NOISY, 5), after_two(build("shuffled"))),
        "cut or edited": (build("a stream"), state | {"seeds": None}),
        "newer Headrace": (build("a stream"), state | {"version": 2}),
        "hr.Loader": (build("a stream"), hr.range(2).prefetch(workers=0).state_dict()),
    }
    for says, (loader, given) in wrong.items():
        before = loader.state_dict()
        with pytest.raises(hr.StateError, match=says):
            loader.load_state_dict(given)
        assert loader.state_dict() == before


def test_another_ranks_state_serves_only_between_epochs(monkeypatch):
    loader = build("a sampler that counts")
    *_, (_, within), _, (_, between) = run(loader, 1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    other = build("a sampler that counts")
    with pytest.raises(hr.StateError, match="by rank 0 of 1, but this is rank 1 of 2"):
        other.load_state_dict(json.loads(within))
    torch.rand(1)
    own = torch.get_rng_state()
    other.load_state_dict(json.loads(between))
    assert torch.equal(torch.get_rng_state(), own)
    assert other.sampler.epoch == 1


STORED = "shuffled", "a stream", "a stream with a state"


@pytest.mark.parametrize("program", STORED)
def test_a_state_of_version_1(program):
    saved = json.loads(FIXTURE.read_text())[program]
    loader = build(program, num_workers=2)
    loader.load_state_dict(saved["state"])
    assert json.loads(json.dumps([batch for batch, _ in run(loader, 2)])) == saved["next"]
