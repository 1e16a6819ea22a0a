"""Saved states: a loader's position as JSON, and the checks that it fits the loader it is given to.

Every field is a scalar or a list of text, and the same fields are always there, so that checkpoint
libraries which flatten or retype nested values leave a state whole.
"""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from headrace.checkpoint import changed_mix
from headrace.checkpoint.elastic_sharding import ElasticShard
from headrace.checkpoint.resume_point import ResumePoint
from headrace.checkpoint.source_checks import Sources
from headrace.graph.context import skips
from headrace.graph.context.skips import Skip
from headrace.graph.describing import describe
from headrace.graph.interfaces import OfOneRank, named_mix
from headrace.graph.node import Node
from headrace.graph.reordering import reordered
from headrace.graph.state.records import StreamPosition, as_record, as_text, from_text
from headrace.graph.traits import Role
from headrace.support.arguments import type_name
from headrace.support.errors import StateError
from headrace.support.system.ranks import in_step

VERSION = 2

_FIELDS: dict[str, type] = {
    "version": int,
    "pipeline": list,
    "epoch": int,
    "taken": int,
    "hint": str,
    "dealt": int,
    "reordered": bool,
    "mixed": str,
    "checksum": str,
}
_SINCE_VERSION_2: dict[str, type] = {
    "skips": str,
    "orders": str,
    "datasets": str,
    "before": str,
    "rank": int,
}

_RANK_ARGUMENTS = re.compile(r"^shard\(.*|^batch\(n=\d+")


def resumed(node: Node, start: ResumePoint) -> Node:
    """The pipeline as it runs in the rest of the epoch of `start`."""
    node = changed_mix.in_phases(node, start.mixed)
    if start.offset and (elastic := ElasticShard.of(node)):
        node = elastic.from_offset(start.offset)
    return reordered(node) if start.reordered else node


def skipping_stages(node: Node, *, is_read_again: bool = False) -> Iterator[int]:
    """The number of each `skip_errors` whose input a resume may read again."""
    if is_read_again and node.traits.role is Role.SKIP_ERRORS:
        yield node.number
    for each in node.inputs:
        yield from skipping_stages(each, is_read_again=is_read_again or node.traits.reads_again)


class StateFormat:
    """Writes and reads the states of one pipeline."""

    def __init__(self, node: Node) -> None:
        self._pipeline = [describe(stage, **stage.size()) for stage in node.walk()]
        self._digest = _digest(self._pipeline)
        self._elastic = ElasticShard.of(node)
        self._sources = Sources(node)
        self._node = node
        self._rank = in_step()

    def write(
        self, start: ResumePoint, position: StreamPosition, skipped: Sequence[Skip]
    ) -> dict[str, Any]:
        """The state at `position` of the pass that began at `start`."""
        taken, operator_state = position.count, as_text(position.state)
        elastic = self._elastic
        state = {
            "version": VERSION,
            "pipeline": self._pipeline.copy(),
            "epoch": start.epoch,
            "taken": taken,
            "hint": operator_state,
            "dealt": 0 if elastic is None else start.offset + taken * elastic.per_step,
            "reordered": start.reordered,
            "mixed": start.mixed,
            "skips": skips.as_text(skips.still_ahead(skipped, operator_state)) if skipped else "",
            "orders": self._sources.orders,
            "datasets": self._sources.own_states(),
            "before": "" if taken or start.before is None else _as_text(start.before),
            "rank": 0 if self._rank is None else self._rank.number,
        }
        state["checksum"] = _checksum(self._digest, state)
        return state

    def read(self, state: Any) -> ResumePoint:
        """Datasets that have a state of their own are given theirs, once all is found to fit."""
        _check_whole(state)
        start = self._start_of(state)
        self._check_rank(state, start)
        if start.is_within_epoch:
            self._sources.check_orders(state.get("orders", ""))
        self._sources.load_own_states(state.get("datasets", ""))
        before = state.get("before")
        return start._replace(
            before=as_record(ResumePoint, from_text(before)) if before else None, is_loaded=True
        )

    def _check_rank(self, state: Mapping[str, Any], start: ResumePoint) -> None:
        """Ranks may differ inside the user's functions, where no argument shows it."""
        node, own = self._node, self._rank
        if own is None or state.get("rank", own.number) == own.number:
            return
        is_one_count = (
            node.output.indexed and not start.reordered
        )  # which ranks in step have in common
        is_told_apart = any(isinstance(each, OfOneRank) and each.count > 1 for each in node.walk())
        has_own = state["datasets"] or state["before"]
        if (has_own or (start.is_within_epoch and not is_one_count)) and not is_told_apart:
            raise StateError(
                f"This state was saved by rank {state['rank']}, but this is rank {own.number}, "
                "whose stream may be another. Each rank needs the state that it saved itself."
            )

    def _start_of(self, state: Mapping[str, Any]) -> ResumePoint:
        pipeline = _pinned_alike(state, self._pipeline)
        start = None if pipeline == self._pipeline else self._in_changed_mix(state, pipeline)
        return start or self._resume_point(state, pipeline)._replace(mixed=state["mixed"])

    def _in_changed_mix(self, state: Mapping[str, Any], saved: list[str]) -> ResumePoint | None:
        """None unless the `saved` pipeline had another form of this one's named mix."""
        found, own = named_mix(self._node), self._pipeline
        if found is None or len(saved) <= len(found[1]):
            return None
        mix, after = found
        at, own_at = len(saved) - len(after) - 1, len(own) - len(after) - 1
        before = mix.inputs_in(saved[at])
        if before is None or saved[at] == own[own_at]:
            return None
        then, now = map(changed_mix.lines_of, (before, mix.inputs_in(own[own_at]) or {}))
        for name in sorted(then.keys() & now.keys()):
            advice = f" For new data, give the mix's input {name!r} a new name."
            old, new = then[name], now[name]
            _compare(
                saved[old.start : old.stop], own[new.start : new.stop], advice, first=old.start
            )
        start = self._resume_point(state, own[: own_at + 1] + saved[at + 1 :])
        if not start.is_within_epoch:
            return start
        node = resumed(self._node, start)
        return start._replace(
            mixed=changed_mix.phases_from(node, start.position, state["mixed"], before),
            skips=changed_mix.renumbered(start.skips, then, now, own_at - at),
        )

    def _resume_point(self, state: Mapping[str, Any], pipeline: list[str]) -> ResumePoint:
        epoch, dealt = state["epoch"], state["dealt"]
        elastic = self._elastic
        is_of_one_rank = state["reordered"] or (state["taken"] and not dealt)
        if pipeline == self._pipeline or elastic is None or is_of_one_rank:
            _compare(pipeline, self._pipeline, self._advice(state))
            offset = dealt % elastic.per_step if elastic else 0
            operator_state, skipped = (
                from_text(state["hint"]),
                skips.parse(state.get("skips", "")),
            )
            return ResumePoint(
                epoch, state["taken"], operator_state, offset, state["reordered"], "", skipped
            )
        kept = len(self._pipeline) - len(elastic.after) - 1
        _compare(pipeline, self._pipeline, "", lenient_from=kept)
        return elastic.resume_point(epoch, dealt)

    def _advice(self, state: Mapping[str, Any]) -> str:
        if not any(line.startswith("shard(") for line in state["pipeline"]):
            return ""
        if any(line.startswith('shard(by="files"') for line in state["pipeline"]):
            return (
                ' With shard(by="files"), each rank needs the state that it saved itself, and the '
                "number of ranks cannot change."
            )
        if self._elastic is not None and state["reordered"]:
            return " With ordered=False, each rank needs the state that it saved itself."
        return (
            " Each rank needs the state that it saved itself, unless shard takes an Indexed and "
            "only maps and one batch follow."
        )


def _as_text(point: ResumePoint) -> str:
    return as_text(point[:3])


def _pinned_alike(state: Mapping[str, Any], own: list[str]) -> list[str]:
    """The state's pipeline, with each `epoch(k)` of `own` that changes nothing in its epoch `k`.

    So a state goes on once its shuffle has been pinned, to keep a held-out part out.
    """
    saved: list[str] = list(state["pipeline"])
    if any(line.startswith(("repeat(", "mix(")) for line in own):
        return saved  # Their inputs run at other epochs than the loader's.
    for number, line in enumerate(own):
        if line == f"epoch(k={state['epoch']})" and saved[number : number + 1] != [line]:
            saved.insert(number, line)
    return saved if len(saved) == len(own) else state["pipeline"]


def _check_whole(state: Any) -> None:
    if not isinstance(state, Mapping):
        fix = "Parse it with json.loads first." if isinstance(state, str | bytes) else _AS_SAVED
        raise StateError(f"Expected the dict from state_dict(), but got {type_name(state)}. {fix}")
    version = state.get("version")
    if type(version) is int and version > VERSION and "checksum" in state:
        raise StateError(
            f"This state has format version {version}, from a newer Headrace. This one reads up "
            f"to version {VERSION}. Upgrade it with pip install --upgrade headrace."
        )
    fields = _FIELDS if type(version) is int and version == 1 else _FIELDS | _SINCE_VERSION_2
    if missing := [name for name in fields if name not in state]:
        cause = "is not a Headrace loader's" if len(missing) > len(fields) - 3 else "is cut"
        raise StateError(f"This state {cause}: it lacks {', '.join(missing)}. {_AS_SAVED}")
    if extra := [name for name in state if name not in fields]:
        raise StateError(f"This state was edited: it has the field {extra[0]!a}. {_AS_SAVED}")
    for name, kind in fields.items():
        if type(state[name]) is not kind:
            raise StateError(
                f"This state was edited: expected {kind.__name__} as its {name}, but got "
                f"{type_name(state[name])}. {_AS_SAVED}"
            )
    if (
        version not in range(1, VERSION + 1)
        or not all(type(line) is str for line in state["pipeline"])
        or state["checksum"] != _checksum(_digest(state["pipeline"]), state)
    ):
        raise StateError(
            f"This state was edited or cut: its contents do not match its checksum. {_AS_SAVED} "
            "To start another epoch, call set_epoch."
        )


_AS_SAVED = "Pass it whole, as state_dict() gave it."


def _compare(
    saved: list[str], own: list[str], advice: str, lenient_from: int = 2**31, first: int = 0
) -> None:
    for number, pair in enumerate(zip_longest(saved, own, fillvalue=""), first):
        then, now = pair
        if number >= lenient_from:
            then, now = (_RANK_ARGUMENTS.sub(lambda m: m[0][:5], line) for line in pair)
        if then != now:
            then, now = (line.encode("unicode_escape").decode() or "nothing" for line in pair)
            raise StateError(
                f"This state is from another pipeline: its stage {number + 1} is {then}, but this "
                f"loader's is {now}. Build the pipeline as it was, or start afresh.{advice}"
            )


def _digest(pipeline: list[str]) -> int:
    return zlib.crc32("\n".join(pipeline).encode("ascii", "replace"))


def _checksum(digest: int, state: Mapping[str, Any]) -> str:
    text = "{epoch} {taken} {hint} {dealt} {reordered:d}{mixed}".format_map(state)
    if state["version"] > 1:
        text += " {skips} {orders} {datasets} {before} {rank}".format_map(state)
    return f"{zlib.crc32(text.encode('ascii', 'replace'), digest):08x}"
