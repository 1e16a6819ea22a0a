"""What a node needs to know about the pass that it is part of."""

from __future__ import annotations

from typing import NamedTuple

from headrace.graph.context.scope import Scope

BLOCK_BYTES = 4_000_000
BLOCK_SECONDS = 0.004

PREPASS_EPOCH = -1
"""The epoch of a pre-pass. Those derived from it are negative too, until one is pinned."""


class Run(NamedTuple):
    scope: Scope
    """The worker, or plain iteration, that this pass belongs to."""

    epoch: int = 0

    want: int = 1
    """How many elements the next stage needs before it can give anything. A generator is never
    asked for more at once, because it may block while holding back those already made."""

    block_bytes: int = BLOCK_BYTES
    """A stage ends its block once the block is this large."""

    given: int | None = None
    """For one block of an element-wise stage: how many elements came before it."""

    lends: bool = False
    """Whether a list gives its own elements, as no function and no loader will get them."""

    def after(self, given: int) -> Run:
        return self if self.want == 1 else Run(*self[:4], given)

    def at_epoch(self, epoch: int) -> Run:
        return Run(self.scope, epoch, self.want, self.block_bytes, None, self.lends)

    def wanting(self, count: int) -> Run:
        return Run(self.scope, self.epoch, count, self.block_bytes, None, self.lends)

    def whole_wants(self, count: int) -> int:
        """A block length near `count` that the next stage can use up without a remainder."""
        return max(1, count // self.want) * self.want
