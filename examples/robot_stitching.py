"""Three ways to make one episode out of several. None of them copies or decodes a frame.

python examples/robot_stitching.py                        # on episodes that it makes up
python examples/robot_stitching.py bridge_dataset/1.0.0   # on an RLDS directory of yours
"""

import itertools
from collections import defaultdict

import numpy as np
from robot_files import given_or_demo

import headrace as hr

STATE, CHUNK = "observation/state", np.arange(8)


def splice_where_states_match(episodes):
    """Follows one episode to where it comes closest to another, then goes on with that one."""

    def meeting(a, b):
        # Not at the ends: episodes often start or finish in the same pose.
        gaps = np.linalg.norm(a[STATE][2:-2, None] - b[STATE][None, 2:-2], axis=-1)
        i, j = np.unravel_index(gaps.argmin(), gaps.shape)
        return gaps[i, j], a[: i + 2], b[j + 2 :]

    meetings = itertools.starmap(meeting, itertools.combinations(episodes.take(30), 2))
    gap, head, tail = min(meetings, key=lambda found: found[0])
    spliced = hr.stitch([head, tail])
    print(f"Spliced {len(head)} + {len(tail)} = {len(spliced)} steps at states {gap:.3f} apart.")


def pair_with_demonstrations(episodes):
    """Puts another episode of the same task before each, a new one in every epoch."""
    by_task = defaultdict(list)
    for number, episode in enumerate(episodes):
        by_task[episode["language_instruction"][0]].append(number)
    queries = [(n, group) for group in by_task.values() if len(group) > 1 for n in group]

    def pair(query, rng):
        number, group = query
        other = rng.choice([n for n in group if n != number])
        return hr.stitch([episodes[other], episodes[number]])

    pairs = hr.source(queries).shuffle().random_map(pair)
    print(f"{len(pairs)} queries have a demonstration of their task.")
    for paired in pairs.take(2):
        shown, asked = np.bincount(paired["segment"])
        print(f"  {paired['language_instruction'][0]!r}: {shown} steps shown, {asked} to predict")


def lay_end_to_end(episodes):
    """Makes long contexts in which no chunk of actions reaches into the next episode."""

    def chunk(anchor):
        context, t = anchor
        values, valid = context.at(t + CHUNK, ["action"], within=t)
        return {"action": values["action"], "valid": valid}

    contexts = episodes.shuffle().epoch(0).batch(4, collate=hr.stitch)
    with hr.anchors(contexts).map(chunk).batch(256).prefetch() as loader:
        valid = np.concatenate([batch["valid"] for batch in loader])
    short = np.count_nonzero(~valid.all(axis=1))
    print(f"{len(contexts)} contexts give {len(valid)} chunks; {short} stop at a seam or an end.")


with given_or_demo() as directory:
    long_enough = hr.rlds(directory, split="train").filter(lambda e: len(e) > 4, indexed=True)
    splice_where_states_match(long_enough)
    pair_with_demonstrations(long_enough)
    lay_end_to_end(long_enough)
