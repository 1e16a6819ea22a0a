"""Which episodes of a LeRobot dataset have files in common, as they do in version 3."""

from headrace.episodes.lerobot.metadata import Entry
from headrace.storage import FileRef


def sharing_files(entries: list[Entry]) -> list[list[Entry]]:
    """The shortest runs of these episodes such that no two runs have a file in common."""
    files = [[part.path for part in (entry.data, *entry.videos)] for entry in entries]
    last_use: dict[FileRef, int] = {path: i for i, paths in enumerate(files) for path in paths}
    runs: list[list[Entry]] = []
    end = -1
    for i, entry in enumerate(entries):
        if i > end:
            runs.append([])
        runs[-1].append(entry)
        end = max(end, *(last_use[path] for path in files[i]))
    return runs
