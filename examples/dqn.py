"""Double DQN with n-step prioritised replay on CartPole. It outlives a killed worker or a restart.

Needs PyTorch and Gymnasium. It keeps its checkpoint in dqn.pt and dqn_replay/.
"""

import copy
from pathlib import Path

import gymnasium as gym
import torch
from torch import nn

import headrace as hr

ACTORS, STEPS, N, DISCOUNT, GOAL = 4, 64, 5, 0.99, 300
OFFSETS = {"obs": [0, N], "action": 0, "reward": range(N), "is_terminal": range(1, N + 1)}
torch.set_num_threads(1)

q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2))
optimizer, replay, done = torch.optim.Adam(q.parameters(), 2e-3), hr.Replay(50_000, priority=0.6), 0
if Path("dqn.pt").exists():
    (weights, moments, done), replay = torch.load("dqn.pt"), hr.Replay.load("dqn_replay")
    q.load_state_dict(weights)
    optimizer.load_state_dict(moments)
policy = hr.Shared(q.state_dict())


def actor(index, rng):
    """Adds steps to the replay, and yields its latest return, once for each version of `policy`."""
    env, network = gym.make("CartPole-v1"), copy.deepcopy(q).requires_grad_(False)
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    length, latest, terminated, truncated = 0, 0, False, False
    while True:
        network.load_state_dict(policy.get())
        for _ in range(STEPS):
            explores = rng.random() < max(0.02, 1 - len(replay) / 4000)
            action = int(rng.integers(2) if explores else network(torch.tensor(obs)).argmax())
            step = {"obs": obs, "action": action, "is_first": not length, "is_terminal": terminated}
            if terminated or truncated:  # The final observation is a step of its own.
                step |= {"reward": 0.0, "is_last": True}
                obs, length, latest, terminated, truncated = env.reset()[0], 0, length, False, False
            else:
                obs, reward, terminated, truncated, _ = env.step(action)
                step, length = step | {"reward": reward, "is_last": False}, length + 1
            replay.add({name: [value] for name, value in step.items()}, stream=index)
        yield max(latest, length)


def learn(target):
    values, valid = replay.sample(128, OFFSETS)
    ids, values = values["id"], {name: torch.tensor(each) for name, each in values.items()}
    obs, later = values["obs"].unbind(1)
    counts = torch.tensor(valid["is_terminal"])  # A reward counts if a step follows it.
    with torch.no_grad():
        rewards = (values["reward"] * counts * DISCOUNT ** torch.arange(N)).sum(1)
        rest = target(later).gather(1, q(later).argmax(1, keepdim=True))[:, 0]
        aim = rewards + DISCOUNT ** counts.sum(1) * ~values["is_terminal"][:, -1] * rest
    error = (q(obs).gather(1, values["action"][:, None])[:, 0] - aim) * counts[:, 0]
    weights = values["probability"] ** -0.4
    optimizer.zero_grad()
    (weights / weights.max() * error.square()).mean().backward()
    optimizer.step()
    replay.update(ids, error.detach().abs() + 0.01)


with hr.actors(actor, ACTORS, policy=policy, lag=1, seed=done).batch(ACTORS).prefetch() as loader:
    for update, returns in enumerate(loader, done + 1):
        target = copy.deepcopy(q)
        for _ in range(48):
            learn(target)
        policy.set(q.state_dict())
        replay.save("dqn_replay")
        torch.save([q.state_dict(), optimizer.state_dict(), update], "dqn.new")
        Path("dqn.new").replace("dqn.pt")
        print(f"update {update}: mean return {returns.mean():.0f} of 500", flush=True)
        if returns.mean() >= GOAL:
            break
