"""Writes the made-up data that the README and the docs read, into the current folder.

demo_robot/1.0.0   an RLDS directory of 12 episodes
series/            12,000 TFRecord rows in two files
"""

from pathlib import Path

from robot_files import write_demo
from series_files import make_series, write_series


def write_missing() -> list[str]:
    """Returns the folders that it wrote. One that exists may hold real data, and is left alone."""
    missing = [name for name in ("demo_robot", "series") if not Path(name).exists()]
    if "demo_robot" in missing:
        write_demo(Path())
    if "series" in missing:
        Path("series").mkdir()
        write_series(Path("series"), *make_series(12_000), files=2)
    return missing


if __name__ == "__main__":
    written = " and ".join(write_missing())
    print(f"Wrote {written}." if written else "demo_robot and series exist already.")
