"""The peers whose needs clash with those of the tests. Run as a program, this installs them."""

import re
from pathlib import Path

from benchmarks.harness.installs import FOLDER, Install


def link_ffmpeg(folder: Path, libraries: Path) -> None:
    """Gives the FFmpeg of PyAV's Linux wheel the plain names that torchcodec asks for.

    The other libraries are linked too, because FFmpeg's look for them beside themselves.
    """
    for library in folder.glob("av.libs/*"):
        plain = re.sub(r"-[0-9a-f]+(\.so\.\d+).*", r"\1", library.name)
        for name in {plain, library.name}:
            (libraries / name).symlink_to(Path("..", library.relative_to(folder)))


OPENCV = Install("opencv", ("--no-deps", "opencv-python-headless==5.1.0.95"), "import cv2")

DALI = Install(
    "dali",
    ("nvidia-dali-cuda120==2.4.0", "nvidia-nvimgcodec-cu12==0.9.0.20"),
    "import nvidia.dali",
)

# LeRobot 0.6 asks for a torchcodec below 0.12, and the Linux wheel of 1.0 needs a CUDA build of
# torch. This PyAV has FFmpeg 8, the latest that torchcodec 0.11 loads.
TORCHCODEC = Install(
    "torchcodec",
    ("--no-deps", "torchcodec==0.11.1", "av==18.1.1"),
    "import torchcodec.decoders",
    link_ffmpeg,
)

CPPRB = Install("cpprb", ("--no-deps", "cpprb==11.0.0"), "import cpprb")

STABLE_BASELINES = Install(
    "stable-baselines3",
    ("--no-deps", "stable-baselines3==2.9.2"),
    "import stable_baselines3.common.buffers",
)


class OwnEnvironment(Install):
    """A peer that needs another Python. Its contenders run `python` themselves."""

    @property
    def python(self) -> Path:
        return FOLDER.with_name(f".venv-{self.name}") / "bin/python"

    def variables(self) -> dict[str, str]:
        return {"HF_HUB_OFFLINE": "1"}

    def why_absent(self) -> str | None:
        is_there = (self.python.parents[1] / "installed").exists()
        return None if is_there else f"{self.name} is not installed (`make interop` installs it)"


LEROBOT = OwnEnvironment("lerobot", (), "")


def main() -> None:
    for peer in OPENCV, DALI, TORCHCODEC, CPPRB, STABLE_BASELINES:
        if peer.why_absent():
            print(f"Installing {peer.name} in {peer.folder}.", flush=True)
            peer.make()
        if reason := peer.why_absent():
            print(f"{reason}. The benchmarks will run without it.")


if __name__ == "__main__":
    main()
