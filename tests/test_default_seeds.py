"""Inputs that are combined never share their draws by accident."""

import pytest

import headrace as hr

DATA = hr.range(100)


def noise(_, rng):
    return rng.random()


RANDOM = {
    "shuffle": lambda **seed: DATA.shuffle(**seed),
    "buffered shuffle": lambda **seed: DATA.shuffle(buffer=50, **seed),
    "random_map": lambda **seed: DATA.random_map(noise, **seed),
    "before other stages": lambda **seed: DATA.shuffle(**seed).map(abs).repeat().take(100),
    "behind a cache": lambda **seed: DATA.shuffle(**seed).epoch(0).cache(),
    "before a split": lambda **seed: DATA.shuffle(**seed).split([1, 0])[0],
    "within a zip": lambda **seed: hr.zip([DATA.shuffle(**seed)]),
    "mix": lambda **seed: hr.mix([hr.source([i]) for i in range(9)], **seed).take(100),
}


def matches(pairs):
    return sum(a == b for a, b in pairs)


@pytest.mark.parametrize("kind", RANDOM)
def test_a_zip_needs_its_seeds_written_out(kind):
    make = RANDOM[kind]
    for other in (make(), make(seed=0)):
        with pytest.raises(hr.PipelineError, match=r"input 0 .* input 1.*seed=2.*aligned.*seed=0"):
            hr.zip([make(), other])
    assert list(hr.zip([make(seed=0), make(seed=0)])) == [(x, x) for x in make()]
    assert matches(hr.zip([make(seed=1), make(seed=2)])) < 80
    assert matches(hr.zip([make(), make(seed=1)])) < 80


@pytest.mark.parametrize("kind", RANDOM)
def test_one_stage_in_two_inputs_keeps_them_aligned(kind):
    shared = RANDOM[kind]()
    assert matches(hr.zip([shared.map(repr), shared.map(str)])) == 100


def test_a_shuffle_stays_one_stage_through_a_split():
    shuffled = DATA.shuffle()
    parts = [shuffled.map(fn).split([0.5, 0.5])[0] for fn in (abs, int)]
    assert matches(hr.zip(parts)) == 50


def test_shuffles_of_unequal_lengths_are_refused_as_they_nearly_agree():
    assert matches(zip(DATA.shuffle(), hr.range(101).shuffle(), strict=False)) > 90
    with pytest.raises(hr.PipelineError, match=r"input 'a' .* input 'b'"):
        hr.zip({"a": DATA.shuffle().repeat(), "b": hr.range(101).shuffle().repeat()})


@pytest.mark.parametrize(
    "inputs",
    [
        lambda: [DATA.shuffle(), DATA],
        lambda: [DATA.shuffle().epoch(0), DATA.shuffle().epoch(1)],
        lambda: [DATA.shuffle(), DATA.shuffle(buffer=100)],
        lambda: [DATA.random_map(noise), DATA.shuffle().random_map(noise)],
    ],
)
def test_default_seeds_that_draw_apart_are_allowed(inputs):
    assert matches(hr.zip(inputs())) < 10


def test_a_state_does_not_tell_a_default_seed_from_one_written_out():
    states = [RANDOM["shuffle"](**s).prefetch(workers=0).state_dict() for s in ({}, {"seed": 0})]
    assert states[0] == states[1]


@pytest.mark.parametrize("combine", [hr.concat, hr.mix])
def test_the_same_elements_in_turn_need_their_seeds_written_out(combine):
    noisy = DATA.random_map(noise)
    for inputs, message in [
        ([DATA.random_map(noise), DATA.map(abs).random_map(noise)], "seed=1 and seed=2"),
        ([DATA.shuffle(1).random_map(noise), DATA.shuffle(2).random_map(noise)], "random_map"),
        ([DATA.shuffle(), DATA.shuffle()], "seed=1 and seed=2"),
        ([noisy, noisy], r"one dataset as its inputs 0 and 1.*repeat\(n\)"),
    ]:
        with pytest.raises(hr.PipelineError, match=message):
            combine(inputs)
    apart = combine([DATA.random_map(noise, seed) for seed in (1, 2)])
    assert len(set(apart.take(200))) == 200
    assert len(set(combine([DATA.random_map(noise, 0)] * 2).take(180))) < 101


@pytest.mark.parametrize("combine", [hr.concat, hr.mix])
def test_other_elements_in_turn_may_have_default_seeds(combine):
    def tagged(x, rng):
        return x, rng.random()

    noisy = DATA.random_map(tagged)
    for inputs in [
        [DATA.shuffle(), hr.range(100, 200).shuffle()],
        [noisy, hr.range(100, 200).random_map(tagged)],
        [DATA[:50].random_map(tagged), DATA[50:].random_map(tagged)],
        [noisy[:50], noisy[50:]],
    ]:
        assert len(set(combine(inputs).take(90))) == 90
