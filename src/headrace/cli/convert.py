"""`headrace convert`: episodes of any format, as LeRobot or RLDS."""

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any

import headrace as hr
from headrace.cli.episode_sets import EpisodeSet, add_choices, as_command_errors, open_episodes
from headrace.cli.outcome import Exit, Outcome
from headrace.episodes.fields import UnknownPath
from headrace.episodes.tasks import tasks_of
from headrace.episodes.writing.contents import as_rate
from headrace.support.wording import counted, format_bytes

_VIDEO = {"copy": None, "none": False} | {codec: {"codec": codec} for codec in ("av1", "h264")}
_ONLY_FOR = {"video": "lerobot", "jpeg_quality": "rlds"}


def add_arguments(add: Callable[..., object]) -> None:
    add("source", metavar="SRC", help="a LeRobot, RLDS, HDF5 or Zarr dataset")
    add("target", metavar="DST", help="a new or empty folder")
    add("--to", required=True, choices=["lerobot", "rlds"], help="the format to write")
    add_choices(add)
    add("--columns", type=_paths, metavar="A,B", help="only these columns, or groups of them")
    add("--resize", type=_size, metavar="HxW", help="scale the cameras to this height and width")
    add("--fit", choices=["stretch", "pad", "crop"], default="stretch", help="as in hr.resize")
    add("--fps", type=_rate, help="the steps a second, for a source that does not say")
    add(
        "--video",
        choices=list(_VIDEO),
        help="for LeRobot: encode all cameras with this codec, or with none store image files "
        "(default: copy video, and encode other cameras as av1)",
    )
    add("--jpeg-quality", type=int, metavar="Q", help="for RLDS: write JPEG in place of PNG")
    add("--workers", type=int, metavar="N", help="(default: one for each core)")


def _paths(text: str) -> list[str]:
    return [path.strip() for path in text.split(",")]


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,9})(?:[x,]([0-9]{1,9}))?", text.lower())):
        raise argparse.ArgumentTypeError(f"expected a size such as 240x320, but got {text!r}")
    return int(found[1]), int(found[2] or found[1])


def _rate(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", text) or not (rate := as_rate(float(text))):
        raise argparse.ArgumentTypeError(f"expected a positive number, but got {text!r}")
    return rate


def run(options: argparse.Namespace) -> Outcome:
    with as_command_errors():
        for name, written in _ONLY_FOR.items():
            if getattr(options, name) is not None and options.to != written:
                raise ValueError(f"--{name.replace('_', '-')} is only for --to {written}.")
        found = open_episodes(options.source, options.split, options.episodes)
        edit = functools.partial(_edited, options.columns, options.resize, options.fit, options.fps)
        _try_on_the_first(found, edit, options)
        episodes = found.episodes.map(edit)
        if options.to == "lerobot":
            video: Any = _VIDEO[options.video or "copy"]
            folder = hr.write_lerobot(
                episodes, options.target, video=video, workers=options.workers
            )
            load = f"hr.lerobot({options.target!r})"
        else:
            named = re.fullmatch(r"(?!all$)([\w-]+)(\[[^+]*)?", found.split or "")
            split, quality = named[1] if named else "train", options.jpeg_quality
            folder = hr.write_rlds(
                episodes, options.target, split=split, jpeg_quality=quality, workers=options.workers
            )
            load = f"hr.rlds({options.target!r}, split={split!r})"
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    lines = [
        f"Wrote {counted(len(episodes), 'episode')} to {folder}, which has {format_bytes(size)}.",
        f"Load them with {load}",
    ]
    if found.other_splits:
        others = ", ".join(found.other_splits)
        how = "--split" if options.to == "rlds" else "--split and another folder"
        lines += [f"That was the split {found.split}. For {others}, run it again with {how}."]
    document = {"path": str(folder), "episodes": len(episodes), "bytes": size}
    return Outcome(Exit.OK, lines, document | {"other_splits": found.other_splits})


def _edited(
    columns: list[str] | None, size: Any, fit: Any, fps: float | None, episode: hr.Episode
) -> hr.Episode:
    episode = _with_only(columns, episode) if columns else episode
    episode = episode.resize(size, fit=fit) if size else episode
    return episode.replace({}, meta={"fps": fps}) if fps else episode


def _with_only(columns: list[str], episode: hr.Episode) -> hr.Episode:
    """LeRobot's groups are parts of a name. The task stays, as nobody thinks of it as a column."""
    paths = []
    for name in columns:
        dotted = [path for path in episode.paths if path.startswith(f"{name}.")]
        paths += dotted if dotted and name not in episode else [name, *dotted]
    kept, tasks = episode.keep(paths), tasks_of(episode)
    has_lost_it = tasks and tasks_of(kept.replace({}, meta={"tasks": None})) is None
    return kept.replace({"task": tasks}) if has_lost_it else kept


def _try_on_the_first(found: EpisodeSet, edit: Any, options: argparse.Namespace) -> None:
    """So that a slip in the arguments is named in the command's own words, and at once."""
    for episode in found.episodes[:1]:
        stated = as_rate(episode.meta.get("fps"))
        if options.to == "lerobot" and not (stated or options.fps):
            raise ValueError(
                f"{options.source} does not say how many steps a second it has, which LeRobot "
                "needs. Give them with --fps."
            )
        if stated and options.fps not in (None, stated):
            raise ValueError(
                f"{options.source} has {stated} steps a second, but --fps is {options.fps}. In "
                "Python, episode[::2] keeps every second step, and write_lerobot's fps= corrects "
                "a rate that is stated wrongly."
            )
        try:
            edit(episode)
        except UnknownPath as error:
            raise ValueError(f"--columns: {error}") from None
