"""Learns CartPole by policy gradient: workers play the episodes while this process learns.

Needs Gymnasium: `pip install gymnasium`.
"""

import gymnasium as gym
import numpy as np

import headrace as hr

ACTORS, UPDATES = 8, 60
DISCOUNT, LEARNING_RATE = 0.99, 0.5

# The trainer sets the policy's weights; the workers get the latest.
policy = hr.Shared(np.zeros(4))


def rollouts(index, rng):
    """Plays for ever, an episode an element."""
    env = gym.make("CartPole-v1")
    env.reset(seed=index)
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


batches = hr.actors(rollouts, ACTORS, policy=policy, lag=1).batch(ACTORS, collate=end_to_end)

weights = policy.get()
with batches.take(UPDATES).prefetch() as loader:
    for update, steps in enumerate(loader, start=1):
        weights = weights + LEARNING_RATE * policy_gradient(steps)
        policy.set(weights)
        if update == 1 or update % 10 == 0:
            mean_return = len(steps["return"]) / ACTORS
            print(f"update {update:3}: mean return {mean_return:3.0f} of 500")
