"""Samples for a vision-language-action model, from two robots that have nothing in common.

python examples/robot_vla.py bridge_dataset/1.0.0 unitree_g1 [EPISODE ...]

The first folder is Bridge, in RLDS: four JPEG cameras and actions of 7 numbers. The second is a
LeRobot dataset with one video camera, here with actions of 26. Numbers choose some of its episodes.
"""

import sys
from functools import partial

import numpy as np

import headrace as hr

SIZE, WIDTH = (224, 224), 32
OFFSETS = {"camera": [-1, 0], "wrist": 0, "action": range(16), "action_mask": 0, "task": 0}


def standardise(episode, camera, wrist, task):
    """Runs once an episode, and decodes nothing. An absent camera is black, and takes no memory."""
    action, absent = episode["action"], np.broadcast_to(np.uint8(0), (len(episode), *SIZE, 3))
    padding = [(0, 0), (0, WIDTH - action.shape[1])]
    columns = {"camera": episode[camera], "wrist": episode[wrist] if wrist else absent}
    columns |= {"action": np.pad(action, padding), "task": episode[task]}
    columns["action_mask"] = np.pad(np.ones(action.shape, bool), padding)
    return hr.Episode(columns).resize(SIZE, fit="pad")


def samples(episodes, **names):
    normalised = episodes.map(hr.statistics(episodes, ["action"]).normalize)
    return hr.steps(normalised.map(partial(standardise, **names)), OFFSETS).shuffle()


def augment(sample, rng):
    """One crop for both frames of the history, so that motion stays motion."""
    values, valid = sample
    box = hr.random_box(SIZE, rng, area=(0.8, 1), ratio=(1, 1))
    return values | {"camera": hr.resize(values["camera"], SIZE, box=box), "valid": valid["action"]}


bridge = hr.rlds(sys.argv[1], split="train")
g1 = hr.lerobot(sys.argv[2], episodes=list(map(int, sys.argv[3:])) or None)
mixture = {
    "bridge": samples(
        bridge,
        camera="observation/image_0",
        wrist="observation/image_3",
        task="language_instruction",
    ),
    "g1": samples(g1, camera="observation.images.cam_high", wrist=None, task="task"),
}
batches = hr.mix(mixture, {"bridge": 2, "g1": 1}).random_map(augment).batch(32)

with batches.prefetch() as loader:
    reading = iter(loader)
    for _ in range(3):
        batch = next(reading)
    state, following = loader.state_dict(), next(reading)

with batches.prefetch(workers=1) as loader:  # as after a restart, on another machine
    loader.load_state_dict(state)
    resumed = next(iter(loader))

print({name: np.shape(value) for name, value in batch.items()})
print("Action widths:", sorted(set(batch["action_mask"].sum(axis=1).tolist())))
print("Resumed exactly:", all(np.array_equal(resumed[name], following[name]) for name in batch))
