"""Checks a dataset, drops its idle steps, stitches the rest, writes it as LeRobot, and views it.

Usage: python robot_curation.py [RLDS_DIRECTORY]    It writes curated/ and curated.html here.
"""

import subprocess
import sys

import numpy as np
from robot_files import given_or_demo

import headrace as hr

STILL = 1e-3  # An action that is smaller than this in every joint moves nothing.


def headrace(*arguments):
    return subprocess.run([sys.executable, "-m", "headrace", *map(str, arguments)]).returncode


def without_idle_steps(episode):
    """The seams of the stitch tell where steps are gone, so that no sample has to span a gap."""
    steps = np.flatnonzero(np.abs(episode["action"][:, :6]).max(axis=1) > STILL)
    stretches = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)
    return hr.stitch([episode[stretch] for stretch in stretches])


with given_or_demo() as directory:
    if headrace("check", directory):
        sys.exit("The dataset is damaged.")
    episodes = hr.rlds(directory, split="train")
    curated = episodes.map(without_idle_steps).filter(len)
    written = hr.lerobot(hr.write_lerobot(curated, "curated", fps=10))
    print(f"Kept {sum(map(len, written))} of {sum(map(len, episodes))} steps.", flush=True)

headrace("view", "curated", "-o", "curated.html")
