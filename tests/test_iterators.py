"""A look at a batch is harmless, `set_epoch(k)` means epoch k, and no iterator ends in silence."""

import itertools
import threading

import psutil
import pytest
from pipelines import Counter
from resuming import saved

import headrace as hr

SHUFFLED = hr.range(50).shuffle()
EPOCHS = [list(SHUFFLED.epoch(k)) for k in range(4)]


def test_each_pass_is_the_next_epoch(executor):
    with SHUFFLED.prefetch(**executor) as loader:
        loader.fill()
        iter(loader)
        assert (list(loader), loader.epoch) == (EPOCHS[0], 0)
        assert list(itertools.islice(loader, 2)) == EPOCHS[1][:2]
        assert (list(loader), loader.epoch) == (EPOCHS[2], 2)
        loader.fill()
        assert (list(loader), loader.epoch) == (EPOCHS[3], 3)


def test_a_look_leaves_no_trace(executor):
    with SHUFFLED.prefetch(**executor) as loader:
        for epoch in range(2):
            assert next(iter(loader)) == EPOCHS[epoch][0]
            assert list(loader) == EPOCHS[epoch]
        kept = iter(loader)
        next(kept)
        assert list(loader) == EPOCHS[2]


def test_looks_that_follow_each_other_move_on_until_an_epoch_is_chosen(executor):
    with SHUFFLED.prefetch(**executor) as loader:
        assert [next(iter(loader)) for _ in range(4)] == [EPOCHS[k][0] for k in (0, 0, 1, 2)]
        loader.set_epoch(0)
        assert list(loader) == EPOCHS[0]


@pytest.mark.parametrize("looks", [1, 3])
def test_a_loaded_state_outlasts_looks(looks, executor):
    with SHUFFLED.prefetch(**executor) as loader:
        list(itertools.islice(loader, 20))
        loader.load_state_dict(saved(loader))
        for _ in range(looks):
            next(iter(loader))
        loader.set_epoch(0)
        assert list(loader) == EPOCHS[0][20:]


@pytest.mark.parametrize("taken", [0, 1, 2, 50, 51])
def test_set_epoch_always_means_that_epoch(taken, executor):
    with SHUFFLED.prefetch(**executor) as loader:
        for epoch in (0, 0, 2, 2, 1):
            loader.set_epoch(epoch)
            elements = iter(loader)
            assert list(itertools.islice(elements, taken)) == EPOCHS[epoch][:taken]
            assert loader.epoch == epoch


@pytest.mark.parametrize("length", [1, 9])
def test_a_look_takes_nothing_from_a_source_that_cannot_start_over(length, executor):
    class Queue:
        def __init__(self):
            self.waiting = [[i] for i in range(length)]

        def __iter__(self):
            while self.waiting:
                yield self.waiting.pop(0)

    with hr.source(Queue()).prefetch(**executor) as loader:
        next(iter(loader)).append("edited")
        elements = iter(loader)
        assert saved(loader)["taken"] == 0
        assert (next(elements), saved(loader)["taken"]) == ([0], 1)
        assert list(elements) == [[i] for i in range(1, length)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("inner", [1, 7, 99])
def test_a_loop_goes_on_after_another_iterator(inner, stream, executor):
    dataset = SHUFFLED.flat_map(lambda i: iter([i])) if stream else SHUFFLED
    with dataset.prefetch(**executor) as loader:
        seen = []
        for step, element in enumerate(loader):
            seen.append(element)
            if step in (0, 4, 49):
                assert len(list(itertools.islice(loader, inner))) == min(inner, 50)
        assert (seen, loader.epoch) == (EPOCHS[0], 0)
        assert list(loader) == EPOCHS[1]


def test_two_iterators_side_by_side_are_refused(executor):
    with SHUFFLED.prefetch(**executor) as loader, pytest.raises(hr.PipelineError, match="zip"):
        list(zip(loader, loader, strict=False))


def test_an_iterator_and_a_state_that_is_loaded_meanwhile(executor):
    with SHUFFLED.prefetch(**executor) as loader:
        running = iter(loader)
        list(itertools.islice(running, 5))
        state = saved(loader)
        loader.load_state_dict(state)
        with pytest.raises(hr.PipelineError, match="load_state_dict"):
            next(running)
        unread = iter(loader)
        loader.set_epoch(3)
        assert list(unread) == EPOCHS[3]


@pytest.mark.parametrize("to", [None, pytest.param("torch", marks=pytest.mark.framework)])
def test_threads_that_share_an_iterator_get_each_element_once(to, executor):
    with hr.range(3000).prefetch(16, to=to, **executor) as loader:
        elements, parts = iter(loader), [[] for _ in range(4)]
        threads = [threading.Thread(target=part.extend, args=(elements,)) for part in parts]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(itertools.chain(*parts)) == list(range(3000))


def test_close_ends_processes_that_are_stopped():
    loader = hr.range(100).prefetch(workers=1)
    next(iter(loader))
    launcher = psutil.Process(loader.stats().worker_pids[0]).parent()
    processes = [launcher, *launcher.children()]
    for process in processes:
        process.suspend()
    loader.close()
    assert not any(process.is_running() for process in processes)


class Sized:
    def __len__(self):
        return 10

    def __iter__(self):
        return iter(range(10))


def test_the_length_of_a_stream_whose_source_states_one():
    stream = hr.source(Sized())
    known = [
        stream.map(float).shuffle(buffer=3).batch(4),
        stream.shard(1, 3, remainder="keep").repeat(2).enumerate(),
        hr.zip([stream, hr.range(10)]).skip(2).take(5).window(2, shift=1),
        hr.concat([hr.source(Sized(), seed=0), hr.range(2)]).batch(5, drop_remainder=True),
    ]
    for dataset in known:
        assert len(dataset.prefetch(workers=0)) == sum(1 for _ in dataset)
    unknown = [stream.filter(bool), stream.batch(2).unbatch(), stream.window(2, key=bool)]
    for dataset in [*unknown, stream.flat_map(range), stream.skip_errors(1), hr.generate(Sized)]:
        with pytest.raises(TypeError, match="stream"):
            len(dataset.prefetch(workers=0))


def test_a_dataset_that_is_its_own_iterator_and_is_spent_says_so(executor):
    with hr.source(Counter(3)).prefetch(**executor) as loader:
        assert list(loader) == [1, 2, 3]
        with pytest.raises(hr.PipelineError, match="spent"):
            list(loader)
