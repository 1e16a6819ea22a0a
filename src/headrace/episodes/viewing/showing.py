"""`Episode.show`: where one episode's page goes."""

import os
import sys
import tempfile
from html import escape
from pathlib import Path

from headrace.diagnosis.saving import checked_target
from headrace.episodes.episode import Episode
from headrace.episodes.viewing.page import FRAME_BYTES, PAGE_BYTES, page_of
from headrace.episodes.viewing.recording import record
from headrace.storage.atomic import write_atomically
from headrace.support.progress import Progress

# A notebook saves every output within its own file.
INLINE_BYTES = 8_000_000
_NAME = "episode.html"


def show(episode: Episode, path: str | os.PathLike[str] | None) -> Path | None:
    if path is None and _is_in_a_notebook():
        _display(_page(episode, INLINE_BYTES).decode())
        return None
    target = None if path is None else checked_target(path, _NAME)
    page = _page(episode, PAGE_BYTES)
    # A new folder, so that nothing is overwritten and no other user can read the page.
    target = target or Path(tempfile.mkdtemp(prefix="headrace-")) / _NAME
    write_atomically(target, page)
    if path is None:
        print(f"To play the episode, open {target.as_uri()}", file=sys.stderr)
    return target


def _page(episode: Episode, limit: int) -> bytes:
    with Progress("Making the page", 1) as progress:
        recording = record(
            episode, limit - FRAME_BYTES, lambda share: progress.show(share, f"{share:.0%}")
        )
    return page_of("Episode", {"rows": None, "notes": [], "summary": ""}, {0: recording.json})


def _is_in_a_notebook() -> bool:
    """IPython in a terminal has no kernel, and cannot show a page."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _display(page: str) -> None:
    """In a frame of its own, so that it shares no names, style or keys with any other output."""
    source = escape(page, quote=False).replace("'", "&#39;")
    frame = (
        f"<iframe title='Episode' sandbox='allow-scripts' srcdoc='{source}' "
        "style='width: 100%; height: 720px; border: 0; resize: vertical'></iframe>"
    )
    fallback = 'This output needs a trusted notebook. Or write a file: show("episode.html").'
    sys.modules["IPython"].display.display({"text/html": frame, "text/plain": fallback}, raw=True)
