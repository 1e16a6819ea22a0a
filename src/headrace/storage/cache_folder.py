"""The user's cache folder, for what is dear to work out and safe to lose."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

_ABANDONED_SECONDS = 3600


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
    drafts = folder / "drafts"
    draft = drafts / os.urandom(12).hex()
    with contextlib.suppress(OSError):
        try:
            for needed in (drafts, (folder / name).parent):
                needed.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(contents)
            draft.replace(folder / name)
        finally:
            draft.unlink(missing_ok=True)
        _remove_abandoned(drafts)


def _remove_abandoned(drafts: Path) -> None:
    """Those of writers that were killed."""
    for draft in drafts.iterdir():
        if len(draft.name) == 24 and time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
            draft.unlink()
