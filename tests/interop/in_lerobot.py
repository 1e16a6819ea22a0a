"""Runs in LeRobot's environment: loads datasets as a training script does, and saves what it got.

Usage: in_lerobot.py FOLDER...    Each gets a FOLDER.npz beside it.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.processor import NormalizerProcessorStep


def all_items(dataset, prefix):
    """They are read in a shuffled order, so that each frame is sought."""
    order = np.random.default_rng(0).permutation(len(dataset)).tolist()
    items = dict(zip(order, map(dataset.__getitem__, order), strict=True))
    return {
        f"{prefix}/{key}": np.array([np.asarray(items[n][key]) for n in sorted(items)])
        for key in items[0]
    }


def normalised(dataset, actions):
    feature = PolicyFeature(FeatureType.ACTION, actions.shape[1:])
    found = {}
    for mode in NormalizationMode.MEAN_STD, NormalizationMode.QUANTILES:
        step = NormalizerProcessorStep(
            {"action": feature}, {FeatureType.ACTION: mode}, dataset.meta.stats
        )
        found[mode.name] = step({"action": torch.from_numpy(actions)})["action"].numpy()
    return found


def after_its_tools(dataset, root):
    """They round the rate down, and their pandas code fails on arrays of several axes."""
    numbers = [
        each for key, each in dataset.features.items() if key not in dataset.meta.camera_keys
    ]
    if dataset.fps % 1 or any(len(each["shape"]) > 1 for each in numbers):
        return dataset
    twice = merge_datasets([dataset] * 2, "local/twice", root.with_name(f"{root.name}-twice"))
    return delete_episodes(twice, [0], root.with_name(f"{root.name}-fewer"), "local/fewer")


def main(root):
    def load(**options):
        return LeRobotDataset("local/data", root, return_uint8=True, **options)

    dataset = load(video_backend="pyav")
    found = all_items(dataset, "pyav") | all_items(load(video_backend="torchcodec"), "torchcodec")
    found |= normalised(dataset, found["pyav/action"])
    offsets = {key: [-1 / dataset.fps, 0] for key in ["action", *dataset.meta.camera_keys]}
    window = load(episodes=[1], delta_timestamps=offsets)[0]
    found |= {f"window/{key}": np.asarray(value) for key, value in window.items()}
    found["stored"] = np.array(dataset.hf_dataset.data["action"].to_pylist())
    edited = after_its_tools(dataset, root)
    np.savez(root.with_suffix(".npz"), **found, edited=edited[len(edited) - 1]["action"])


for folder in sys.argv[1:]:
    main(Path(folder))
