"""A loop over episodes around a loop over their steps. A dataset for each episode costs nothing.

python examples/robot_nested.py                        # on episodes that it makes up
python examples/robot_nested.py bridge_dataset/1.0.0   # on an RLDS directory of yours
"""

import time

import numpy as np
from robot_files import given_or_demo

import headrace as hr

with given_or_demo() as directory:
    episodes = hr.rlds(directory, split="train")
    print(f"{len(episodes)} episodes, such as {episodes[0]}")

    steps, start = 0, time.perf_counter()
    for i, episode in enumerate(episodes.shuffle()):
        effort = 0.0
        # A step is a nested dict with its images decoded. `for step in episode` goes in order.
        for step in hr.source(episode).shuffle(seed=i):
            effort += np.linalg.norm(step["action"])
            steps += 1
        if i < 3:
            task = episode["language_instruction"][0]
            print(f"{len(episode)} steps of {task!r}: the actions' norms sum to {effort:.2f}")

    print(f"Decoded {steps} steps in {time.perf_counter() - start:.2f} s.")
