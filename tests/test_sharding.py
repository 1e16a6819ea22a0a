"""`shard`, masks, and states that move to another number of ranks."""

import itertools
import os
import socket
import subprocess
import sys
import textwrap
import time
import warnings

import numpy as np
import pytest
from resuming import saved
from support import Log, assert_same, load
from tfrecord_writer import example, write_tfrecord

import headrace as hr

KINDS = {
    "indexed": hr.range,
    "generated": lambda n: hr.generate(lambda: range(n)),
    "filtered": lambda n: hr.range(n).filter(lambda _: True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_three_remainders(kind):
    for length, count in itertools.product(range(8), range(1, 5)):
        rounds = length // count
        for index in range(count):
            own, shard = list(range(index, length, count)), KINDS[kind](length).shard
            assert list(shard(index, count, remainder="keep")) == own
            assert list(shard(index, count, remainder="drop")) == own[:rounds]
            filler = [length - 1] * (-(-length // count) - len(own))
            assert list(shard(index, count, remainder="pad")) == own + filler


def test_a_remainder_must_be_chosen_unless_there_is_none():
    with pytest.raises(ValueError, match=r"7 elements evenly among 2.*\"drop\""):
        hr.range(7).shard(0, 2)
    with pytest.raises(ValueError, match="7 elements evenly among 2"):
        list(KINDS["generated"](7).shard(1, 2))
    assert list(KINDS["generated"](6).shard(1, 2)) == list(hr.range(6).shard(1, 2)) == [1, 3, 5]
    assert list(hr.range(3).repeat().shard(1, 2).take(4)) == [1, 0, 2, 1]
    assert list(hr.generate(itertools.count).shard(1, 2).take(2)) == [1, 3]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((2, 2), {}, "below its count"),
        ((-1, 2), {}, "index"),
        ((0, 0), {}, "count"),
        ((0,), {}, "both"),
        ((0, 2), {"remainder": True}, '"drop", "pad" or "keep"'),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hr.range(4).shard(*arguments, **options)


@pytest.mark.parametrize("size", [1, 4, 11, 32])
@pytest.mark.parametrize("kind", KINDS)
def test_21_examples_on_2_ranks_take_equal_steps_and_their_masks_sum_to_21(kind, size):
    def rank(index):
        rows = KINDS[kind](21).shard(index, 2, remainder="pad").map(lambda i: {"id": i})
        return load(rows.batch(size, mask="valid"), mode="thread")

    batches = rank(0), rank(1)
    assert len(batches[0]) == len(batches[1])
    everything = [*batches[0], *batches[1]]
    assert {(b["id"].shape, b["valid"].shape, b["valid"].dtype.name) for b in everything} == {
        ((size,), (size,), "bool")
    }
    assert sorted(np.concatenate([b["id"][b["valid"]] for b in everything])) == list(range(21))


def test_filler_stays_filler_through_later_stages():
    padded = hr.range(3).shard(1, 2, remainder="pad")
    rows = hr.concat([padded, padded]).repeat(2).flat_map(lambda i: [{"id": i}] * 2).cache()
    [batch] = rows.shuffle().batch(20, mask="real")
    assert batch["id"][batch["real"]].tolist() == [1] * 8


def test_filler_in_any_input_of_a_zip_is_masked_and_a_tuple_gets_its_mask_last():
    padded = hr.range(3).shard(1, 2, remainder="pad")
    [(_, _, valid)] = hr.zip([hr.range(2), padded]).batch(3, mask="valid")
    assert valid.tolist() == [True, False, False]
    with pytest.raises(ValueError, match=r"transform\(iter\) comes between"):
        padded.transform(iter).batch(3, mask="valid")


def test_a_mask_needs_a_dict_with_room_for_it():
    with pytest.raises(hr.DataError, match=r"expected dicts.*ndarray"):
        list(hr.range(3).batch(2, mask="valid"))
    with pytest.raises(hr.DataError, match="already"):
        list(hr.source([{"valid": 1}]).batch(2, mask="valid"))
    with pytest.raises(TypeError, match="field's name"):
        hr.range(3).batch(2, mask=True)


def test_one_file_feeds_four_workers_on_each_of_two_ranks(tmp_path):
    write_tfrecord(tmp_path / "one", (example({"id": [i]}) for i in range(240)))
    for index in range(2):
        rows = hr.tfrecord(tmp_path / "one").shard(index, 2)
        slow = rows.map(lambda row: time.sleep(0.01) or (int(row["id"][0]), os.getpid()))
        ids, pids = zip(*load(slow, workers=4), strict=True)
        assert (ids, len(set(pids))) == (tuple(range(index, 240, 2)), 4)


def test_an_indexed_source_reads_only_its_ranks_records(executor, tmp_path):
    log = Log(tmp_path / "log")
    got = load(hr.range(30).map(lambda i: log.add(i) or i).shuffle().shard(2, 3), **executor)
    assert sorted(map(int, log.lines())) == sorted(got)


def dealt(index, count, size, *, length=250, remainder="pad", epochs=1):
    rows = hr.range(length).shuffle().repeat(epochs).shard(index, count, remainder=remainder)
    noisy = rows.random_map(lambda i, rng: {"id": i, "noise": rng.random()})
    return noisy.batch(size, mask="valid").map(dict)


def global_batches(count, size, state=None, steps=None, **options):
    """Each as its sorted rows; and the last rank's state after them."""
    by_rank = []
    for index in range(count):
        with dealt(index, count, size, **options).prefetch(mode="thread") as loader:
            if state is not None:
                loader.load_state_dict(state)
            by_rank.append(list(itertools.islice(loader, steps)))
            last = saved(loader)
    return [
        sorted(row for b in step for row in zip(b["id"][b["valid"]], b["noise"], strict=False))
        for step in zip(*by_rank, strict=True)
    ], last


@pytest.mark.parametrize("epochs", [1, None])
def test_a_save_on_4_ranks_gives_the_same_global_batches_on_2(epochs):
    unbroken, _ = global_batches(4, 8, steps=12, epochs=epochs)
    for steps in (0, 3, 8):
        _, state = global_batches(4, 8, steps=steps, epochs=epochs)
        assert global_batches(2, 16, state, 12 - steps, epochs=epochs)[0] == unbroken[steps:]


def test_any_run_of_rank_counts_and_batch_sizes_gives_each_element_once():
    everything, _ = global_batches(1, 250)
    state, rows = None, []
    for count, size, steps in [(4, 8, 1), (3, 7, 2), (3, 7, 1), (1, 50, 0), (5, 3, 4), (2, 9, 99)]:
        batches, state = global_batches(count, size, state, steps)
        rows += itertools.chain(*batches)
    assert sorted(rows) == everything[0]
    assert global_batches(3, 5, state)[0] == []


def test_the_epoch_after_a_change_of_ranks_is_whole(executor):
    _, state = global_batches(4, 8, steps=1)
    with dealt(1, 3, 7).prefetch(**executor) as loader:
        loader.load_state_dict(state)
        assert len(list(loader)) == 11
        assert_same(list(loader), list(dealt(1, 3, 7).epoch(1)))


def test_what_is_left_must_divide_too():
    _, state = global_batches(4, 2, steps=1, length=24, remainder=None)
    with pytest.raises(hr.StateError, match=r"16 elements.*3 ranks.*remainder"):
        global_batches(3, 2, state, length=24, remainder=None)
    assert len(global_batches(3, 2, state, length=24, remainder="pad")[0]) == 3


@pytest.mark.parametrize(
    "build",
    [
        lambda index: KINDS["generated"](8).shard(index, 2),
        lambda index: hr.range(8).shard(index, 2).shuffle(),
        lambda index: hr.range(8).shard(index, 2).batch(2).batch(2),
    ],
)
def test_other_pipelines_need_each_ranks_own_state(build):
    with pytest.raises(hr.StateError, match=r"index=0.*index=1.*saved itself"):
        build(1).prefetch().load_state_dict(saved(build(0).prefetch()))


@pytest.fixture
def environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_")) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    return lambda **names: [monkeypatch.setenv(name, str(each)) for name, each in names.items()]


@pytest.mark.parametrize(
    "names",
    [
        {"RANK": 1, "WORLD_SIZE": 3},
        {"RANK": 1, "WORLD_SIZE": 3, "SLURM_PROCID": 0, "SLURM_NTASKS": 1},
        {"SLURM_PROCID": 1, "SLURM_NTASKS": 3},
        {"SLURM_PROCID": 1, "SLURM_NTASKS": 6, "SLURM_STEP_NUM_TASKS": 3},
        {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 3},
    ],
)
def test_the_rank_comes_from_the_launcher(names, environment):
    environment(**names)
    assert list(hr.range(6).shard()) == [1, 4]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({}, r"shard\(0, 1\)"),
        ({"RANK": 3, "WORLD_SIZE": 3}, "RANK='3'"),
        ({"RANK": "", "WORLD_SIZE": 3}, "RANK=''"),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_JOB_NODELIST": "n1"}, "srun"),
    ],
)
def test_no_rank_is_guessed(names, message, environment):
    environment(**names)
    with pytest.raises(hr.PipelineError, match=message):
        hr.range(6).shard()


JOINING = {
    "torch": """
        import torch.distributed as dist
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        leave = dist.destroy_process_group
    """,
    "jax": """
        import jax
        address = f"127.0.0.1:{port}"
        alone = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, 2, rank, **alone)
        leave = jax.distributed.shutdown
    """,
}


@pytest.mark.parametrize("framework", JOINING)
@pytest.mark.framework
def test_real_ranks_find_their_shards_and_are_warned_without(framework, environment):
    environment(GLOO_SOCKET_IFNAME="lo", JAX_PLATFORMS="cpu")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    code = f"""
        import sys, warnings
        import headrace as hr
        rank, port = map(int, sys.argv[1:])
        {JOINING[framework]}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print("got", list(hr.range(4).shard().prefetch(workers=0)), len(caught))
            list(hr.range(4).shard(0, 1).cache().prefetch(workers=0))
            unsharded = hr.range(4).prefetch(workers=0)
            list(unsharded), list(unsharded)
        print(*[each.message for each in caught if "shard" in str(each.message)], sep="|")
        leave()
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    ranks = [
        subprocess.Popen([*command, str(rank), str(port)], stdout=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    try:
        for rank, process in enumerate(ranks):
            out = process.communicate(timeout=100)[0]
            assert f"got {[rank, rank + 2]}" in out
            assert out.count("one of 2 ranks") == out.count("Add .shard()") == 1
    finally:
        for process in ranks:
            process.kill()


def test_torchruns_variables_alone_bring_the_warning(environment):
    environment(RANK=1, WORLD_SIZE=2)
    with pytest.warns(UserWarning, match="2 ranks of torchrun"):
        load(hr.range(3), workers=0)


def test_a_finite_filter_after_shard_warns_once():
    rows = hr.range(8).shard(0, 2).filter(bool)
    with pytest.warns(UserWarning, match=r"filter\(bool\).*unequal.*before shard") as caught:
        loader = rows.batch(2).prefetch(workers=0)
        list(loader), list(loader)
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load(rows.repeat().take(9), workers=0)
        load(hr.range(9).filter(bool).shard(0, 2), workers=0)
        load(hr.range(9).shard(0, 1).filter(bool), workers=0)
