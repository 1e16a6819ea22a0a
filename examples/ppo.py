"""PPO on CartPole. Kill a worker and it goes on; stop it and run it again, and it resumes.

Needs PyTorch and Gymnasium. It keeps its checkpoint in ppo.pt, in the current folder.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import headrace as hr

ACTORS, ENVS, STEPS, DISCOUNT, TRACE, GOAL = 4, 8, 64, 0.98, 0.8, 400
torch.set_num_threads(1)


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))


model = nn.ModuleDict({"policy": mlp(2), "value": mlp(1)})
optimizer, done = torch.optim.Adam(model.parameters(), 3e-3), 0
if Path("ppo.pt").exists():
    weights, moments, done = torch.load("ppo.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
policy = hr.Shared(model["policy"].state_dict())


def actor(index, rng):
    """Yields a rollout of its environments for each version of the policy."""
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", ENVS))
    obs, _ = envs.reset(seed=int(rng.integers(2**31)))
    network, ended = mlp(2).requires_grad_(False), np.zeros(ENVS, bool)
    while True:
        network.load_state_dict(policy.get())
        steps = []
        for _ in range(STEPS):
            log_p = network(torch.tensor(obs)).log_softmax(-1).numpy()
            action = (log_p + rng.gumbel(size=log_p.shape)).argmax(-1)
            after, reward, terminated, truncated, _ = envs.step(action)
            # The step after an episode's end only resets it, and so is not `real`.
            steps.append((obs, action, log_p, reward, after, terminated, ~ended))
            obs, ended = after, terminated | truncated
        returns = list(envs.return_queue)[-ENVS:] or [0.0]
        yield tuple(map(np.stack, zip(*steps, strict=True))), np.mean(returns)


def learn(obs, action, old_log_p, reward, after, terminated, real):
    """Each argument has the axes of actor, step and environment."""
    with torch.no_grad():
        value, next_value = model["value"](obs)[..., 0], model["value"](after)[..., 0]
        advantage = (reward.float() + DISCOUNT * ~terminated * next_value - value) * real
        for t in reversed(range(STEPS - 1)):
            advantage[:, t] += DISCOUNT * TRACE * real[:, t] * advantage[:, t + 1]
    data = [each[real] for each in (obs, action, old_log_p, advantage, advantage + value)]
    for rows in torch.cat([torch.randperm(len(data[0])) for _ in range(8)]).chunk(32):
        obs, action, old_log_p, gain, target = (each[rows] for each in data)
        change = (model["policy"](obs).log_softmax(-1) - old_log_p)[range(len(rows)), action]
        ratio, gain = change.exp(), (gain - gain.mean()) / gain.std()
        loss = -torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
        optimizer.zero_grad()
        (loss + (model["value"](obs)[:, 0] - target).square().mean()).backward()
        optimizer.step()


actors = hr.actors(actor, ACTORS, policy=policy, lag=0, seed=done)
with actors.batch(ACTORS).prefetch(to="cpu") as loader:
    for update, (rollouts, returns) in enumerate(loader, done + 1):
        learn(*rollouts)
        policy.set(model["policy"].state_dict())
        torch.save([model.state_dict(), optimizer.state_dict(), update], "ppo.new")
        Path("ppo.new").replace("ppo.pt")
        print(f"update {update}: mean return {returns.mean():.0f} of 500", flush=True)
        if returns.mean() >= GOAL:
            break
