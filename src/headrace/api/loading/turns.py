"""Where each new iterator of a loader starts, and what becomes of the one before.

A loader has one set of workers, so its iterators take turns. An older one keeps its position, and
goes on from there if it is read again. The newer one has then lost its turn for good, and raises:
two that alternated would restart the pipeline at every element.

An iterator that gave one element and no more was a *look*. The next one starts where it did, so
that a look on one rank does not put that rank an epoch ahead. Only a look after a look moves on.
"""

import weakref

from headrace.api.loading.receiver import Receiver
from headrace.checkpoint.resume_point import ResumePoint

LOST_TO_AN_OLDER = (
    "Two iterators of one loader were read side by side, as in zip(loader, loader), but a loader "
    "serves one at a time. Call prefetch() once for each. For pairs of neighbours, zip one "
    "iterator with itself."
)
LOST_TO_A_STATE = (
    "This iterator was under way when load_state_dict moved its loader. Iterate the loader anew, "
    "which goes on from that state."
)


class Turn:
    """One iterator's claim on the loader."""

    def __init__(self, receiver: Receiver, origin: ResumePoint) -> None:
        self.receiver: Receiver | None = receiver
        self.origin = origin
        """Where it began."""

        self.point: ResumePoint | None = None
        """Where it goes on, once it has no receiver. None for wherever the loader then is."""

        self.refusal: str | None = None


class Turns:
    def __init__(self) -> None:
        self.receiver: Receiver | None = None
        self.origin = ResumePoint()
        """Where the current pass began, or the next begins if there is no receiver."""

        self._turn: weakref.ref[Turn] | None = None
        self._chosen: ResumePoint | None = None
        self._before_looks: ResumePoint | None = None
        """Where the looks began, if there have been only looks since."""

        self._may_look_again = True

    @property
    def taken(self) -> int:
        """In the current pass."""
        return 0 if self.receiver is None else self.receiver.count - self.origin.taken

    @property
    def was_a_look(self) -> bool:
        return self.receiver is not None and self.taken == 1 and not self.receiver.ended

    @property
    def is_being_read(self) -> bool:
        return self._turn is not None and self._turn() is not None

    @property
    def _is_spent(self) -> bool:
        ended = self.receiver is not None and self.receiver.ended
        return self.taken > 1 or (ended and bool(self.taken or self.origin.is_within_epoch))

    def next_origin(self) -> ResumePoint:
        """For a new pass. The caller then makes it the current one."""
        chosen, self._chosen = self._chosen, None
        following, was_a_look = ResumePoint(self.origin.epoch + 1), self.was_a_look
        if chosen is not None or self._is_spent:
            self._before_looks, self._may_look_again = None, True
            return chosen or following
        if not was_a_look:
            return self.origin
        self._before_looks = self._before_looks or self.origin
        stays, self._may_look_again = self._may_look_again, False
        return self.origin if stays else following

    def choose_epoch(self, epoch: int) -> ResumePoint | None:
        """Makes the next pass be of `epoch`. Gives the point to move to now, if there is one."""
        is_spent, start = self._is_spent, ResumePoint(epoch)
        if not is_spent:  # A state that was loaded, and only looked at since, still holds.
            points = self._before_looks, self.origin
            start = next((each for each in points if each and each.epoch == epoch), start)
        self._chosen, self._may_look_again = None, True
        if epoch == self.origin.epoch and not is_spent:
            return None
        is_under_way = self.receiver is not None and not self.receiver.ended and self.taken > 0
        if is_under_way and self.is_being_read:
            self._chosen = start  # It holds even if that iterator goes on first.
        return None if self._chosen and epoch == self.origin.epoch else start

    def following(self, origin: ResumePoint) -> ResumePoint:
        """`origin`, with the point at which the current pass is left."""
        receiver = self.receiver
        left = self.origin if receiver is None else receiver.here()
        before = left._replace(before=None) if left.taken else left.before
        return origin._replace(before=before, is_loaded=receiver is None and left.is_loaded)

    def forget_choices(self) -> None:
        self._chosen, self._before_looks, self._may_look_again = None, None, True

    def begin(self) -> Turn:
        assert self.receiver is not None
        turn = Turn(self.receiver, self.origin)
        self._turn = weakref.ref(turn)
        return turn

    def resume(self, turn: Turn) -> None:
        """Once the receiver is at its point."""
        turn.receiver, turn.origin, self._turn = self.receiver, self.origin, weakref.ref(turn)

    def interrupt(self, *, refusal: str | None = None, follows: bool = False) -> None:
        """Takes the receiver from its iterator. One that `follows`, if it is unread, goes along."""
        turn, receiver, self._turn = self._turn() if self._turn else None, self.receiver, None
        if turn is None or receiver is None or receiver.ended or receiver.error is not None:
            return  # It says the same from now on.
        turn.receiver = None
        if follows and not self.taken:
            turn.point = None
        elif refusal is not None:
            turn.refusal = refusal
        else:
            turn.point = receiver.here()
