"""Training samples in the style of Octo: history, an action chunk and a goal, shuffled globally.

python examples/robot_octo.py                        # on episodes that it makes up
python examples/robot_octo.py bridge_dataset/1.0.0   # on an RLDS directory of yours
"""

import numpy as np
from robot_files import given_or_demo

import headrace as hr

HISTORY, CHUNK, CROP = np.array([-1, 0]), np.arange(4), 0.9


def standardise_bridge(episode):
    """Relabels the actions as the moves that the arm really made, of which the last is unknown."""
    moves = np.diff(episode["observation/state"][:, :6], axis=0)
    episode = episode[:-1]
    actions = np.hstack([moves, episode["action"][:, 6:]])
    return episode.replace({"action": actions, "observation/image": episode["observation/image_0"]})


def drop_idle_steps(episode):
    return episode[episode["action"].any(axis=1)]


def sample(anchor, rng):
    """Reads and decodes three frames, however long the episode is."""
    episode, t = anchor
    history, history_valid = episode.at(t + HISTORY, ["observation/image", "observation/state"])
    chunk, chunk_valid = episode.at(t + CHUNK, ["action"])
    goal = rng.integers(t + 1, len(episode))
    frames = np.stack([*history["observation/image"], episode["observation/image"][goal]])
    frames = augment(frames, rng)
    return {
        "image": frames[:-1],
        "state": history["observation/state"],
        "history_valid": history_valid,
        "action": chunk["action"],
        "action_valid": chunk_valid,
        "goal_image": frames[-1],
        "steps_to_goal": goal - t,
        "task": episode["language_instruction"][t],
    }


def augment(frames, rng):
    """One crop and one brightness for all of a sample's frames, so that motion stays motion."""
    size = np.array(frames.shape[1:3])
    height, width = crop = (CROP * size).astype(int)
    top, left = rng.integers(size - crop + 1)
    cropped = frames[:, top : top + height, left : left + width]
    return (cropped * rng.uniform(0.8, 1.2)).clip(0, 255).astype(np.uint8)


with given_or_demo() as directory:
    raw = hr.rlds(directory, split="train")
    # These maps run once for each episode, never for each sample, and decode nothing.
    standardise = standardise_bridge if "observation/image_0" in raw[0] else drop_idle_steps
    episodes = raw.map(standardise).filter(lambda episode: len(episode) > 1, indexed=True)
    stats = hr.statistics(episodes, ["action", "observation/state"])
    # The last step has no future to draw a goal from.
    anchors = hr.anchors(episodes.map(stats.normalize), where=lambda e: np.arange(len(e) - 1))
    print(f"Standardising kept {stats['action'].count} of {len(hr.steps(raw))} steps.")

    batches = anchors.shuffle().repeat().random_map(sample).batch(64)
    with batches.take(20).prefetch() as loader:
        actions = []
        for batch in loader:
            actions.append(batch["action"][batch["action_valid"]])

    print(f"A batch from {len(anchors)} samples:")
    for name, value in batch.items():
        print(f"  {name:14}{value.dtype}{list(value.shape)}")
    actions = np.concatenate(actions)
    print(f"Normalised actions: mean {actions.mean():.2f}, deviation {actions.std():.2f}")
