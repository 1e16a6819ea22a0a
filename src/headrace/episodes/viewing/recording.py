"""One episode as the page holds it: its tracks, made to fit a budget of bytes."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column
from headrace.episodes.episode import SEGMENT, Episode
from headrace.episodes.tasks import tasks_of
from headrace.episodes.viewing.cameras import Camera, Frame, is_camera
from headrace.episodes.viewing.plots import bytes_per_step, can_plot, plot_track
from headrace.episodes.viewing.texts import changes_in, text_track
from headrace.episodes.viewing.tracks import (
    LONGEST_NAME,
    UNREADABLE,
    Track,
    as_json,
    message_of,
    shown,
    stride_for,
)
from headrace.support.system.machine import usable_cores

DEFAULT_FPS = 10
_MOST_CAMERAS = 12
_MOST_OTHER_COLUMNS = 100
_MOST_SEAMS = 2000
_LARGE_SIDE, _SMALL_SIDE = 640, 320
_FRAMES_PER_RUN = 32
_MOST_THREADS = 8
_ATTEMPTS = 6

# Of the budget. Cameras get whatever the others leave.
_PLOTS_SHARE, _PLOTS_SHARE_BESIDE_CAMERAS, _TEXTS_SHARE = 0.8, 0.3, 0.1


class Recording(NamedTuple):
    json: bytes
    cost: int
    """Its size, or more if its frames are so plain that their size hides the work of decoding."""

    is_thinned: bool
    """Whether some steps have no frame or value of their own."""

    has_errors: bool


def columns_of(episode: Episode) -> dict[str, Column]:
    """An episode of no steps has nothing to show of them."""
    return dict(zip(episode.paths, episode._columns, strict=True)) if len(episode) else {}


def record(episode: Episode, limit: int, on_progress: Callable[[float], None]) -> Recording:
    """Sizes are only estimated beforehand, so a recording over the limit is made again."""
    budget = 0.97 * limit
    for _ in range(_ATTEMPTS):
        recording = _record(episode, budget, on_progress)
        if len(recording.json) <= limit:
            return recording
        budget *= 0.8 * limit / len(recording.json)
    return _record(episode, 0, on_progress)


def _record(episode: Episode, budget: float, on_progress: Callable[[float], None]) -> Recording:
    notes: list[str] = []
    try:
        meta = episode.meta
    except UNREADABLE as error:
        meta = {}
        notes.append(f"Its meta cannot be read. {message_of(error)}")
    has_errors = bool(notes)
    held = columns_of(episode)
    filmed = [path for path, column in held.items() if is_camera(path, column)]
    others = [path for path in held if path not in filmed]
    if left_out := filmed[_MOST_CAMERAS:] + others[_MOST_OTHER_COLUMNS:]:
        notes.append(
            f"Columns left out: {len(left_out):,}, from {shown(left_out[0], LONGEST_NAME)} on. "
            "To see them, call episode.keep(paths).show()."
        )
    cameras = {path: Camera(path, held[path]) for path in filmed[:_MOST_CAMERAS]}
    share = _PLOTS_SHARE_BESIDE_CAMERAS if cameras else _PLOTS_SHARE
    columns = {path: held[path] for path in others[:_MOST_OTHER_COLUMNS]}
    tracks = _value_tracks(columns, meta, budget * share, budget * _TEXTS_SHARE)
    task = _or_error(partial(_task_track, episode, budget * _TEXTS_SHARE / 2))
    seams = _seams(held.get(SEGMENT), notes)
    left = budget - len(as_json([list(tracks.values()), task, seams]))
    films, frame_cost = _camera_tracks(cameras, len(episode), meta, left, on_progress)
    tracks |= films
    fps = meta.get("fps")
    has_fps = isinstance(fps, Real) and 0 < float(fps) < math.inf
    every = [task, *tracks.values()]
    document = {
        "length": len(episode),
        "fps": float(meta["fps"]) if has_fps else DEFAULT_FPS,
        "hasFps": has_fps,
        "task": task,
        "seams": seams,
        "notes": notes,
        "isThinned": (is_thinned := any(map(_is_thinned, every))),
        "tracks": [{"path": shown(path, LONGEST_NAME), **track} for path, track in tracks.items()],
    }
    has_errors = has_errors or any(track.get("errors") for track in every)
    text = as_json(document)
    return Recording(text, max(len(text), frame_cost), is_thinned, has_errors)


def _is_thinned(track: Track) -> bool:
    return track.get("isPartial") or (track.get("stride", 1) > 1 and not track.get("isConstant"))


def _or_error(make: Callable[[], Track]) -> Track:
    try:
        return make()
    except UNREADABLE as error:
        return {"kind": "error", "message": message_of(error), "errors": 1, "notes": []}


def _by_path(meta: Mapping[str, Any], key: str, path: str) -> Any:
    return meta[key].get(path) if isinstance(meta.get(key), Mapping) else None


def _value_tracks(
    columns: dict[str, Column], meta: Mapping[str, Any], for_plots: float, for_texts: float
) -> dict[str, Track]:
    """Plots share by their width, so that all keep the same steps."""
    widths = {path: bytes_per_step(column) for path, column in columns.items() if can_plot(column)}

    def track(path: str) -> Track:
        if path not in widths:
            return text_track(columns[path], for_texts / (len(columns) - len(widths)))
        budget = for_plots * widths[path] / sum(widths.values())
        return plot_track(columns[path], _by_path(meta, "names", path), budget)

    return {path: _or_error(partial(track, path)) for path in columns}


def _task_track(episode: Episode, budget: float) -> Track:
    tasks = tasks_of(episode)
    return text_track(np.array(tasks, object), budget) if tasks else {"kind": "none"}


def _seams(segments: Column | None, notes: list[str]) -> list[int]:
    if segments is None or lazy.layout_of(segments).shape:
        return []
    try:
        seams = changes_in(segments)[1:]
    except UNREADABLE:  # The column's own track has the message.
        return []
    if len(seams) > _MOST_SEAMS:
        notes.append(f"The first {_MOST_SEAMS:,} of {len(seams):,} seams are marked.")
    return list(map(int, seams[:_MOST_SEAMS]))


def _camera_tracks(
    cameras: dict[str, Camera],
    length: int,
    meta: Mapping[str, Any],
    budget: float,
    on_progress: Callable[[float], None],
) -> tuple[dict[str, Track], int]:
    """The tracks, and the bytes that were planned for them.

    All cameras keep the same steps. Pictures shrink before any step is left out.
    """
    moving = [camera for camera in cameras.values() if camera.can_move]
    for side in _LARGE_SIDE, _SMALL_SIDE:
        step_bytes = sum(camera.bytes_per_frame(side) for camera in moving)
        if (stride := stride_for(length, step_bytes, budget)) == 1:
            break
    steps = {
        path: range(0, length if camera.can_move else 1, stride) for path, camera in cameras.items()
    }
    runs = [
        (path, own[start : start + _FRAMES_PER_RUN])
        for path, own in steps.items()
        for start in range(0, len(own), _FRAMES_PER_RUN)
    ]
    frames: dict[str, list[Frame]] = {path: [] for path in cameras}
    threads = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
    try:
        made = threads.map(lambda run: cameras[run[0]].frames(run[1], side), runs)
        for done, ((path, _), some) in enumerate(zip(runs, made, strict=True), 1):
            frames[path] += some
            on_progress(done / len(runs))
    finally:
        threads.shutdown(cancel_futures=True)
    tracks = {
        path: camera.track(steps[path], frames[path], shown(_by_path(meta, "units", path) or "", 9))
        for path, camera in cameras.items()
    }
    return tracks, int(step_bytes * math.ceil(length / stride))
