"""Finds the episodes of a file: it is one, it has a group for each, or they lie end to end."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from headrace.episodes.arrays import ends as marks
from headrace.episodes.arrays import tables
from headrace.episodes.arrays.tables import ACTIONS, FLAGS, MAX_STEPS, OBSERVATIONS, StepTable
from headrace.episodes.arrays.tree import Arrays, ArrayTree, listed, rows_of
from headrace.episodes.fields import Names
from headrace.episodes.file_columns import error_in
from headrace.support.errors import DataError

_EPISODE_ENDS = "meta/episode_ends", "episode_ends"
_GROUPS_COMPARED = 8

# Not every number is an episode's: `robot_0` and `robot_1` are two arms in one.
_EPISODE_NAME = re.compile(
    r"\d+|(ep|episode|traj|trajectory|demo|demonstration|rollout|trial|run)[-_ ]?\d.*",
    re.IGNORECASE,
)


class Options(NamedTuple):
    """As the readers take them."""

    split: str | None = None
    max_steps: int | None = None
    groups: str | None = None
    ends: Sequence[str] | None = None
    final_step: bool = False
    bgr: bool | None = None


class EpisodeError(DataError):
    """Its arguments are the problem, and the name of the episode that has it."""


@contextlib.contextmanager
def errors_in(file: object) -> Iterator[None]:
    """Names the file, and the episode if it is known, in any `DataError` of the block."""
    try:
        yield
    except DataError as error:
        problem, episode = error.args if isinstance(error, EpisodeError) else (error, None)
        raise error_in(file, problem, episode) from error.__cause__


def tables_in(tree: ArrayTree, options: Options) -> list[StepTable]:
    top = tree.names_in("") or []
    if options.groups is not None:
        return _in_groups(tree, _matching(tree, options.groups), options)
    if options.ends is not None:
        return [_flat(tree, options.ends, options) if options.ends else _single(tree, options)]
    if flags := [name for name in FLAGS if tree.array(f"/{name}") is not None]:
        return [_flat(tree, flags, options)]
    data = tree.names_in("/data")
    has_demos = data and tree.array(f"/data/{data[0]}/actions") is not None
    for name in () if has_demos else _EPISODE_ENDS:
        if tree.array(f"/{name}") is not None:
            return [_flat(tree, [name], options)]
    if tree.array("/action") is not None:
        return [_single(tree, options)]
    if data is not None:
        _refuse_episodes_beside_data(tree, top)
        return _in_groups(tree, [f"/data/{name}" for name in data], options)
    groups = [name for name in filter(_EPISODE_NAME.fullmatch, top) if _is_group(tree, name)]
    if groups and not set(ACTIONS).intersection(top):
        return _in_top_groups(tree, top, groups, options)
    if {*ACTIONS, *OBSERVATIONS}.intersection(top):
        return [_single(tree, options)]
    raise DataError(
        "Expected actions or observations, groups such as 'episode_0' or 'data/demo_0', or an "
        f"array such as 'meta/episode_ends' or 'terminals', but it holds {listed(top)}. Name the "
        "groups that are episodes, as with groups='*' or groups='runs/*'; or the array that "
        "tells where they end, with ends=; or pass ends=[] if it is one episode."
    )


def _refuse_episodes_beside_data(tree: ArrayTree, top: list[str]) -> None:
    for name in filter(_EPISODE_NAME.fullmatch, top):
        if set(ACTIONS).intersection(tree.names_in(f"/{name}") or ()):
            raise DataError(
                f"The group {name!r} has actions, but lies beside 'data'. Move it in, or pass "
                "groups='data/*' to leave it out."
            )


def splits_in(tree: ArrayTree) -> list[str]:
    """The names of robomimic's lists of episodes."""
    return tree.names_in("/mask") or []


def _is_group(tree: ArrayTree, name: str) -> bool:
    return tree.names_in(f"/{name}") is not None


def _refuse_option(value: object, option: str, layout: str) -> None:
    if value not in (None, False):
        raise DataError(f"`{option}` is for {layout}, which this is not. Omit it.")


def _beside(tree: ArrayTree, members: list[str]) -> tuple[Names, ...]:
    """The arrays in these members of the root, which are about all episodes."""
    found: list[Names] = []
    for member in members:
        if _is_group(tree, member):
            found += [("", member, *names) for names in tree.arrays_under(f"/{member}")]
        elif tree.array(f"/{member}") is not None:
            found.append(("", member))
    return tuple(found)


def _in_top_groups(
    tree: ArrayTree, top: list[str], groups: list[str], options: Options
) -> list[StepTable]:
    beside = _beside(tree, sorted(set(top) - {*groups, "mask"}))
    if stray := [names[1] for names in beside if names[2:] and names[2] in ACTIONS]:
        raise DataError(
            f"The group {stray[0]!r} has actions, but is not named as the episodes beside it are, "
            f"such as {groups[0]!r}. Pass a pattern for the groups that are episodes as groups=."
        )
    found = _in_groups(tree, [f"/{name}" for name in groups], options)
    return [table._replace(other=beside + table.other) for table in found]


def _matching(tree: ArrayTree, pattern: str) -> list[str]:
    paths = [""]
    for part in pattern.strip("/").split("/"):
        members = [f"{path}/{name}" for path in paths for name in tree.names_in(path) or ()]
        paths = [path for path in members if fnmatchcase(path.rpartition("/")[2], part)]
        paths = [path for path in paths if path != "/mask" and tree.names_in(path) is not None]
        if not paths:
            known = listed([path[1:] for path in members])
            raise DataError(f"No group matches groups={pattern!r}. It holds {known}.")
    return paths


def _in_groups(tree: ArrayTree, paths: list[str], options: Options) -> list[StepTable]:
    _refuse_option(options.max_steps, "max_steps", "a file of episodes that lie end to end")
    parents = {path.rpartition("/")[0] for path in paths}
    start = len(parents.pop()) + 1 if len(parents) == 1 else 1
    by_name = {path[start:]: path for path in paths}
    names = list(by_name) if options.split is None else _split(tree, options.split, list(by_name))
    names.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))
    constants = _constants(tree, paths)
    found = []
    for name in names:
        with _about(name):
            found.append(_episode(tree, by_name[name], options, constants)._replace(name=name))
    return found


@contextlib.contextmanager
def _about(episode: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise EpisodeError(str(error), episode) from None


def _split(tree: ArrayTree, split: str, names: list[str]) -> list[str]:
    known = splits_in(tree)
    if split not in known or (mask := tree.array(f"/mask/{split}")) is None:
        raise DataError(f"There is no split {split!r}. Its group 'mask' has {listed(known)}.")
    if rows_of(mask) > MAX_STEPS // 100:
        raise DataError(f"The split {split!r} claims {rows_of(mask):,} episodes. Correct it.")
    entries = np.ravel(tree.read(mask, 0, rows_of(mask))).tolist()
    chosen = [each.decode() if isinstance(each, bytes) else str(each) for each in entries]
    if absent := sorted(set(chosen) - set(names)):
        raise DataError(f"The split {split!r} lists {listed(absent)}, which it lacks. Correct it.")
    return chosen


def _constants(tree: ArrayTree, paths: list[str]) -> set[Names]:
    by_length: dict[int | None, Arrays] = {}
    for path in paths[:_GROUPS_COMPARED]:
        try:
            arrays = tree.arrays_under(path) if tree.names_in(path) is not None else {}
        except DataError:
            continue  # It is raised again for that episode, by its name.
        by_length[tables.length_of(arrays, by_any_name=True)] = arrays
        if len(by_length) == 2:
            return tables.constants(*by_length.values())
    return set()


def _episode(tree: ArrayTree, path: str, options: Options, constants: set[Names]) -> StepTable:
    if tree.names_in(path) is None:
        raise DataError(
            "Expected each member of 'data' to be a group, or else an array 'meta/episode_ends' "
            "that divides their rows into episodes. Move this member out, add that array, or "
            "pass ends=[] if the file is one episode."
        )
    arrays, counted = tree.arrays_under(path), _num_samples(tree, path)
    length = rows_of(arrays["actions",]) if ("actions",) in arrays else counted
    if counted not in (None, length):
        raise DataError(
            f"Its num_samples is {counted}, but 'actions' has {length} rows. Correct one."
        )
    is_robomimic = length is not None and path.startswith("/data/")
    if length is None:
        length = tables.length_of(arrays, by_any_name=options.groups is not None)
    if length is None:
        raise DataError(
            "Expected actions, observations or an attribute num_samples to give its length, but "
            f"it holds {listed(tree.names_in(path) or [])}. Add one of them, or remove the group. "
            f"If the episodes are its members, pass groups='{path.rpartition('/')[0][1:]}/*/*'."
        )
    return _table(tree, path, arrays, length, options, constants, is_known=is_robomimic)


def _num_samples(tree: ArrayTree, path: str) -> int | None:
    if (counted := tree.attribute(path, "num_samples")) is None:
        return None
    length = np.asarray(counted).item() if np.size(counted) == 1 else counted
    if not isinstance(length, int | float) or not 0 <= length <= MAX_STEPS or length % 1:
        raise DataError(f"Expected a num_samples of 0 to {MAX_STEPS:,}, but got {length!r:.40}.")
    return int(length)


def _single(tree: ArrayTree, options: Options) -> StepTable:
    _refuse_option(options.split, "split", "a file with a group for each episode")
    _refuse_option(options.max_steps, "max_steps", "a file of episodes that lie end to end")
    arrays = tree.arrays_under("")
    is_aloha = ("action",) in arrays
    length = rows_of(arrays["action",]) if is_aloha else tables.length_of(arrays, by_any_name=True)
    if length is None:
        raise DataError("Expected an array with a row for each step, but it has none. Write one.")
    if options.bgr is None:
        options = options._replace(bgr=_is_from_opencv(tree, arrays))
    table = _table(tree, "", arrays, length, options, set(), is_known=is_aloha)
    if options.ends is None:
        marks.refuse_other_ends(tree, arrays, table.bounds, [])
    return table


def _is_from_opencv(tree: ArrayTree, arrays: Arrays) -> bool:
    """ALOHA and RoboTwin give OpenCV their RGB frames, which it takes for BGR."""
    is_robotwin = ("action",) not in arrays and _is_group(tree, "joint_action")
    compress = tree.attribute("", "compress")
    is_compressed = compress is not None and bool(np.all(compress))
    return is_robotwin or is_compressed or ("compress_len",) in arrays


def _table(
    tree: ArrayTree,
    group: str,
    arrays: Arrays,
    length: int,
    options: Options,
    constants: set[Names],
    *,
    is_known: bool,
) -> StepTable:
    """In the known layouts of robomimic and ALOHA, an array of another length is metadata."""
    longer = tables.longer_arrays(arrays, length, by_any_name=options.final_step or not is_known)
    if options.final_step and not longer - constants:
        raise DataError(
            f"`final_step` is for episodes with one observation more than actions, but this has "
            f"{length} steps and no array of {length + 1} rows. Omit it."
        )
    return tables.table_of(
        tree,
        group,
        arrays,
        length,
        longer=longer,
        aside=constants,
        is_strict=not is_known,
        from_opencv=bool(options.bgr),
    )


def _flat(tree: ArrayTree, sources: Sequence[str], options: Options) -> StepTable:
    """`sources` are the arrays that tell where episodes end."""
    _refuse_option(options.split, "split", "a file with a group for each episode")
    _refuse_option(options.final_step, "final_step", "a file or a group that is one episode")
    top = tree.names_in("") or []
    is_nested = _is_group(tree, "data") and not {*ACTIONS, *OBSERVATIONS, *FLAGS}.intersection(top)
    group = "/data" if is_nested else ""
    sources = [_path_of_ends(tree, group, name) for name in sources]
    lists = {name: marks.listed_ends(tree, name) for name in sources if marks.lists_episodes(name)}
    outside = [name for name in top if (name != "data" if is_nested else lists and name == "meta")]
    arrays = {
        names: array
        for names, array in tree.arrays_under(group).items()
        if "/".join((group, *names))[1:] not in lists and (is_nested or names[0] not in outside)
    }
    if sources[0] in FLAGS:
        length = rows_of(arrays.get(("actions",)) or arrays[sources[0],])
    else:
        length = tables.length_of(arrays, by_any_name=True) or 0
    for name, ends in lists.items():
        length = int(ends[-1]) if len(ends) else 0
        tables.refuse_other_lengths(arrays, length, name, by_any_name=is_nested)
    table = tables.table_of(tree, group, arrays, length, from_opencv=bool(options.bgr))
    marked = [marks.marked_ends(tree, name, length) for name in sources if name not in lists]
    bounds = marks.bounds_from([*lists.values(), *marked], length, options.max_steps)
    if options.ends is None and not lists:
        marks.refuse_other_ends(tree, arrays, bounds, sources)
        if len(sources) == 1 and options.max_steps is None:
            marks.refuse_unmarked_ends(tree, arrays, bounds, sources[0])
    beside = [names for names in _beside(tree, outside) if "/".join(names[1:]) not in lists]
    return table._replace(other=(*table.other, *beside), bounds=bounds, is_flat=True)


def _path_of_ends(tree: ArrayTree, group: str, name: str) -> str:
    """The array's path from the root. `name` may also be its path as a column."""
    for path in (f"/{name}", f"{group}/{name}"):
        if tree.array(path) is not None:
            return path[1:]
    held = listed(tree.names_in(group) or [])
    raise DataError(f"There is no array {name!r} for `ends`. It holds {held}.")
