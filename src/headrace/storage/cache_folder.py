"""The user's cache folder, for what is slow to work out and safe to lose."""

import contextlib
import os
from pathlib import Path

from headrace.storage.atomic import Draft, remove_abandoned

_DRAFT_NAME_BYTES = 12


def cache_folder() -> Path | None:
    """`HEADRACE_CACHE`, or else `headrace` in the XDG cache folder. None if there is no home."""
    if chosen := os.environ.get("HEADRACE_CACHE"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111 (Path's raises where it has none)
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):  # noqa: PTH111
        if Path(base).is_absolute():
            return Path(base, "headrace")
    return None


def recall(name: str) -> bytes | None:
    """What was published under `name`, which the caller has to check; None if it cannot be read."""
    folder = cache_folder()
    try:
        return None if folder is None else (folder / name).read_bytes()
    except OSError:
        return None


def publish(name: str, contents: bytes) -> None:
    """Readers get all of it or none, and racing writers both succeed. Failing is no error."""
    folder = cache_folder()
    if folder is None:
        return
    target, drafts = folder / name, folder / "drafts"
    with contextlib.suppress(OSError):
        for needed in (drafts, target.parent):
            needed.mkdir(parents=True, exist_ok=True)
        path = drafts / os.urandom(_DRAFT_NAME_BYTES).hex()
        with contextlib.closing(Draft(target, path)) as draft:
            draft.file.write(contents)
            draft.file.flush()  # a sync for each file would be slow, and its reader checks it
            draft.publish()
        remove_abandoned(drafts.glob("[0-9a-f]" * len(path.name)))
