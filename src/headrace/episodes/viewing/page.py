"""Puts the page together from its markup, its style, its scripts and the data."""

import base64
import hashlib
from collections.abc import Mapping
from html import escape
from importlib import resources
from string import Template
from typing import Any

from headrace.episodes.viewing.tracks import as_json

PAGE_BYTES = 32_000_000
FRAME_BYTES = 100_000
"""More than all that a page holds besides its list and its recordings."""

_SCRIPTS = "tracks.js", "plot.js", "player.js", "list.js"


def page_of(title: str, index: dict[str, Any], recordings: Mapping[int, bytes]) -> bytes:
    """Each recording has an element of its own, so that only the one that is played is parsed."""
    own = resources.files(__package__)
    report_style = resources.files("headrace.diagnosis").joinpath("page.css").read_text("utf-8")
    script = "\n".join(own.joinpath(name).read_text("utf-8") for name in _SCRIPTS)
    parts = {"index": as_json(index)} | {f"episode-{n}": each for n, each in recordings.items()}
    page = Template(own.joinpath("page.html").read_text("utf-8")).substitute(
        title=escape(title),
        style=report_style + own.joinpath("viewer.css").read_text("utf-8"),
        data="\n".join(
            f'<script type="application/json" id="{name}">{part.decode()}</script>'
            for name, part in parts.items()
        ),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode()
