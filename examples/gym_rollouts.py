"""Learns CartPole by policy gradient: workers play the episodes while this process learns.

Needs Gymnasium: `pip install gymnasium`.
"""

import gymnasium as gym
import numpy as np

import headrace as hr

ACTORS, EPISODES_PER_UPDATE, UPDATES = 2, 8, 60
DISCOUNT, LEARNING_RATE = 0.99, 0.5

# The trainer sets the policy's weights; the workers get the latest.
policy = hr.Shared(np.zeros(4))


def rollouts(seed):
    """Plays for ever, an episode an element."""
    env = gym.make("CartPole-v1")
    rng = np.random.default_rng(seed)
    env.reset(seed=seed)
    while True:
        weights = policy.get()
        observation, _ = env.reset()
        scores, done = [], False
        while not done:
            chance_of_right = 1 / (1 + np.exp(-observation @ weights))
            action = int(rng.random() < chance_of_right)
            scores.append((action - chance_of_right) * observation)  # d log p(action) / d weights
            observation, _, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
        # Each step earns 1, so the discounted return depends only on the steps left.
        steps_left = np.arange(len(scores), 0, -1)
        yield {"score": np.array(scores), "return": (1 - DISCOUNT**steps_left) / (1 - DISCOUNT)}


def end_to_end(episodes):
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


def policy_gradient(steps):
    """The natural gradient: a least-squares fit of the advantages to the policy's scores."""
    advantage = (steps["return"] - steps["return"].mean()) / steps["return"].std()
    return np.linalg.lstsq(steps["score"], advantage, rcond=None)[0]


batches = hr.range(ACTORS).interleave(rollouts).batch(EPISODES_PER_UPDATE, collate=end_to_end)

weights = policy.get()
# A small buffer keeps the rollouts fresh: all that waits in it was played with older weights.
with batches.take(UPDATES).prefetch(2) as loader:
    for update, steps in enumerate(loader, start=1):
        weights = weights + LEARNING_RATE * policy_gradient(steps)
        policy.set(weights)
        if update == 1 or update % 10 == 0:
            mean_return = len(steps["return"]) / EPISODES_PER_UPDATE
            print(f"update {update:3}: mean return {mean_return:3.0f} of 500")
