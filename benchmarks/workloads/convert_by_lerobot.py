"""LeRobot's own writer on the frames of `convert`. It runs in LeRobot's environment.

It prints the seconds that it took, without its imports. The frames are plain JPEG files, so it is
spared the reading of RLDS.
"""

import sys
import tempfile
from pathlib import Path
from time import perf_counter

import cv2
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def main(folder: Path, episodes: int, steps: int, fps: int, joints: int) -> None:
    count = len(list(folder.glob("*.jpg")))

    def picture(number: int) -> np.ndarray:
        return cv2.imread(str(folder / f"{number % count}.jpg"), cv2.IMREAD_COLOR_RGB)

    axes = ["height", "width", "channels"]
    camera = {"dtype": "video", "shape": picture(0).shape, "names": axes}
    vector = {"dtype": "float32", "shape": (joints,), "names": None}
    cameras = {"observation.images.top": 0, "observation.images.wrist": count // 2}
    features = {name: dict(camera) for name in cameras}
    features |= {"observation.state": vector, "action": vector}
    with tempfile.TemporaryDirectory() as target:
        start = perf_counter()
        dataset = LeRobotDataset.create(
            "local/data",
            fps,
            features,
            Path(target, "data"),
            streaming_encoding=True,
            encoder_drop_on_full=False,
            encoder_threads=1,
        )
        for episode in range(episodes):
            numbers = np.random.default_rng(episode).standard_normal((steps, 2, joints), np.float32)
            for step, (state, action) in enumerate(numbers, episode * steps):
                frames = {name: picture(step + first) for name, first in cameras.items()}
                dataset.add_frame(
                    {"observation.state": state, "action": action, "task": "sweep", **frames}
                )
            dataset.save_episode()
        dataset.finalize()
        print(perf_counter() - start)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
