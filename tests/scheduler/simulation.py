"""Runs the real scheduler and real plans against simulated workers, in simulated time.

No user code runs. An element is a number with a cost and a size. Workers follow the protocol as
real ones do: they take steps on credit, decline them, say when they are stuck, and hand back tasks.
Each message takes a while to arrive, and the coordinator deals with one event at a time.

Run this file to print the table of docs/scaling.md.
"""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np

import headrace as hr
from headrace.graph.access import Split
from headrace.graph.context.skips import Skips
from headrace.graph.node import numbered
from headrace.graph.reordering import reordered
from headrace.graph.state.records import StreamPosition
from headrace.graph.state.remainder import InputSpan, remainders
from headrace.protocol import messages
from headrace.protocol.messages import Begin, Delivery, Output, Settings, Stalled, Taken
from headrace.protocol.packed_blocks import DATA, FATAL, PackedBlock
from headrace.protocol.reports import Ask
from headrace.scheduler import events
from headrace.scheduler.flow.tuning import Tuning
from headrace.scheduler.planning.planner import make_plan
from headrace.scheduler.planning.segments import SegmentKind
from headrace.scheduler.scheduler import Scheduler
from headrace.worker.loop import LONG_STUCK_SECONDS, STUCK_SECONDS

LATENCY_SECONDS = 100e-6
EVENT_SECONDS = 150e-6
"""A task is three events. `make bench ARGS=many-workers` measures what they really cost."""

START_SECONDS = 0.05
ELEMENT_SECONDS = 0.005
MOST_SLOWDOWN = 1000
BATCH = 32
EPISODE = 200

COSTS = {
    "even": lambda rng, n: np.ones(n),
    "uneven": lambda rng, n: rng.lognormal(0, 1, n),
    # One stretch in ten, of 2,000 elements each, is ten times as slow.
    "bursty": lambda rng, n: rng.choice([1] * 9 + [10], n // 2000 + 1).repeat(2000)[:n],
    # One element in 2,000 takes as long as 200 others, which is about a second.
    "stragglers": lambda rng, n: np.where(rng.random(n) < 1 / 2000, 200, 1),
}

PIPELINES = {
    "map": lambda n, workers: hr.range(n).map(abs),
    "filter, batch, map": lambda n, workers: hr.range(n).filter(abs).batch(BATCH).map(abs),
    "flat_map": lambda n, workers: hr.range(n // EPISODE).flat_map(range),
    "interleave": lambda n, workers: hr.range(n // EPISODE).interleave(range, cycle=workers),
}


@dataclass
class Simulation:
    pipeline: str
    workers: int
    costs: str = "even"
    seconds: float = 5.0
    """Of work for each worker."""

    element_bytes: int = 10_000
    size: int | None = None
    memory: int | None = None
    is_pool_fixed: bool = True
    ordered: bool = True
    consumer_seconds: float = 0.0
    """For each element."""

    seed: int = 0

    def __post_init__(self):
        count = int(self.workers * self.seconds / ELEMENT_SECONDS) // EPISODE * EPISODE
        costs = COSTS[self.costs](np.random.default_rng(self.seed), count)
        self.work_before = np.cumsum([0, *costs * ELEMENT_SECONDS / costs.mean()])
        self.count = count
        self.now = self._free_at = 0.0
        self._agenda, self._order = [], itertools.count()
        self._timer = None
        self.pool, self._parties = {}, {}
        self.steps, self.taken = [], []
        self.live_blocks, self.live_bytes, self.most_bytes = set(), 0, 0
        self.events = 0
        self.ended_at = self.error = None

        # Without a `memory` of the user's, the loader takes half of 4 GB a core.
        memory = self.memory or self.workers * 2 * 10**9
        adaptive = self.size is None and self.memory is None
        fixed = self.workers if self.is_pool_fixed else None
        settings = Settings(self.size, memory, adaptive, fixed, self.workers)
        self.scheduler = Scheduler(settings, Tuning(), self._pack_error, lambda: self.now)
        node = numbered(PIPELINES[self.pipeline](count, self.workers)._node)
        node = node if self.ordered else reordered(node)
        self.plan = make_plan(node, self.workers, ordered=self.ordered)
        # States mean nothing here, but with ordered=False the scheduler takes them apart.
        self._states = (
            (0, None) if "filter" in self.pipeline else remainders(0, None, [InputSpan(0)])
        )
        self.consumer = _Consumer(self)

    def run(self):
        """Until nothing more happens. `ended_at` is None after a deadlock."""
        self.tell(events.Planned(self.plan))
        self.tell(Begin(0, 0, 0, None, {}, Skips(), None))
        self.consumer.take_next()
        while self._agenda:
            self.now, _, act = heapq.heappop(self._agenda)
            act()
            assert self.now < MOST_SLOWDOWN * self.seconds, "It goes on, but gets nowhere."
        return self

    def busy_share(self, start=0.0, stop=None):
        """Of all workers' time in this part of the epoch."""
        stop = self.ended_at if stop is None else stop
        begins, ends = np.array(self.steps).T
        busy = (np.minimum(ends, stop) - np.maximum(begins, start)).clip(0).sum()
        return busy / (self.workers * (stop - start))

    @property
    def steady_share(self):
        """The same from a quarter to three quarters of the time that the work should take."""
        return self.busy_share(self.seconds / 4, self.seconds * 3 / 4)

    @property
    def coordinator_share(self):
        return self.events * EVENT_SECONDS / self.ended_at

    def report(self):
        return self.scheduler.report(Ask(0, False))

    def after(self, seconds, act):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), act))

    def tell(self, event):
        self._free_at = max(self._free_at, self.now + LATENCY_SECONDS) + EVENT_SECONDS
        self.events += 1
        self.after(self._free_at - self.now, partial(self._handle, event))

    def pack(self, numbers, length=None):
        """A block that stands for the source's elements with these numbers."""
        token = object()
        nbytes = len(numbers) * self.element_bytes
        self.live_blocks.add(token)
        self.live_bytes += nbytes
        self.most_bytes = max(self.most_bytes, self.live_bytes)
        return PackedBlock(length or len(numbers), nbytes, DATA, (token, numbers), self._states)

    def unpack(self, packed):
        token, numbers = packed.contents
        self.live_blocks.remove(token)
        self.live_bytes -= packed.nbytes
        return numbers

    def _pack_error(self, error):
        return self.pack([], 1)._replace(kind=FATAL, states=error)

    def kill(self, number):
        state, worker = list(self.pool.items())[number]
        worker.die()
        self.tell(events.Died(state, "A worker", "was killed"))

    def _handle(self, event):
        for command in self.scheduler.handle(event):
            self._carry_out(command)

    def _carry_out(self, command):
        match command:
            case events.Send(worker, sent):
                self.after(LATENCY_SECONDS, partial(self.pool[worker].receive, sent))
            case Delivery():
                self.after(LATENCY_SECONDS, partial(self.consumer.receive, command))
            case events.StartWorker(worker):
                self.pool[worker] = _Worker(self, worker)
            case events.StartSerial(worker, _, segment):
                self.pool[worker] = _SerialWorker(self, worker, segment)
            case events.StopSerial(worker):
                self.pool[worker].stop()
            case events.StartSource(runner, _, segment):
                self._parties[runner] = _Source(self, runner, segment)
            case events.CutSplit(runner, start, size):
                self._parties[runner].cut(start, size)
            case events.StopSource(runner):
                self._parties.pop(runner).stop()
            case events.Answer(reader):
                reader.receive(command)
            case events.Free(packed):
                self.unpack(packed)
            case events.SetTimer(seconds) if self._timer is None:
                self._timer = seconds
                self.after(seconds, self._ring)

    def _ring(self):
        self._timer = None
        self.tell(events.TimerRang())


class _Consumer:
    def __init__(self, simulation):
        self._sim = simulation
        self._buffer = deque()
        self._totals = Taken(0, 0, 0, 0)
        self._waits = False

    def receive(self, delivery):
        self._buffer.append(delivery)
        if self._waits:
            self._waits = False
            self.take_next()

    def take_next(self):
        sim = self._sim
        if not self._buffer:
            self._waits = True
            sim.tell(Stalled(*self._totals))
        elif (delivery := self._buffer.popleft()).packed is None:
            sim.ended_at = sim.now
        elif delivery.packed.kind == FATAL:
            sim.unpack(delivery.packed)
            sim.ended_at, sim.error = sim.now, delivery.packed.states
        else:
            seconds = sim.consumer_seconds * len(delivery.packed.contents[1])
            sim.after(seconds, partial(self._finish, delivery))

    def _finish(self, delivery):
        packed, (job, elements, nbytes, blocks) = delivery.packed, self._totals
        self._sim.taken += self._sim.unpack(packed)
        self._totals = Taken(job, elements + packed.length, nbytes + packed.nbytes, blocks + 1)
        if delivery.wants_acknowledgement:
            self._sim.tell(self._totals)
        self.take_next()


class _Worker:
    def __init__(self, simulation, state):
        self._sim, self._state = simulation, state
        self._tasks, self._pulls = {}, deque()
        self._sent, self._is_busy, self._is_dead = 0, True, False
        simulation.after(START_SECONDS, partial(self._end_step, messages.Ready()))

    def die(self):
        """What it holds is lost with it."""
        self._is_dead = True

    def receive(self, sent):
        for message in sent:
            if isinstance(message, messages.Start):
                self._tasks[message.task] = {"start": message, "left": None}
            elif isinstance(message, messages.Pull):
                self._pulls.append(message)
            elif (task := self._tasks.pop(message.task, None)) and task["left"] is None:
                self._inputs_of(task["start"])
        self._take_step()

    def _say(self, message):
        if not self._is_dead:
            self._sim.tell(events.Heard(self._state, message))

    def _inputs_of(self, start):
        if isinstance(start.split, PackedBlock):
            return self._sim.unpack(start.split)
        scale = EPISODE if start.may_block else 1
        return range(start.split.start * scale, start.split.stop * scale)

    def _take_step(self):
        while self._pulls and not (self._is_busy or self._is_dead):
            pull = self._pulls.popleft()
            if (task := self._tasks.get(pull.task)) is None:
                continue
            if self._sent >= pull.until_bytes:
                self._say(Output(pull.task, [], True, False, 0.0, 0, 0, b""))
                continue
            if task["left"] is None:
                task["left"] = self._inputs_of(task["start"])
            self._is_busy = True
            count, seconds, length = self._extent(task, pull)
            self._sim.steps.append((self._sim.now, self._sim.now + seconds))
            for late in (STUCK_SECONDS, LONG_STUCK_SECONDS):
                if seconds > pull.seconds + late:
                    stuck = messages.Stuck(pull.task, late == LONG_STUCK_SECONDS)
                    self._sim.after(pull.seconds + late, partial(self._get_stuck, stuck))
            self._sim.after(seconds, partial(self._give, task, pull, count, length, seconds))

    def _extent(self, task, pull):
        """How many of the source's elements a step covers, its seconds, and its block's length."""
        left, before = task["left"], self._sim.work_before
        if isinstance(task["start"].split, PackedBlock):  # Batches cost nothing.
            length = min(pull.elements, -(-len(left) // BATCH))
            return length * BATCH, 0.0, length
        in_time = before.searchsorted(before[left[0]] + pull.seconds) - left[0]
        in_bytes = -(-pull.nbytes // self._sim.element_bytes)
        count = int(max(1, min(len(left), pull.elements, in_time, in_bytes)))
        return count, before[left[0] + count] - before[left[0]], count

    def _get_stuck(self, stuck):
        self._say(stuck)
        for number, task in list(self._tasks.items()):
            if task["start"].movable and task["left"] is None:
                self._say(messages.Returned(number, self._tasks.pop(number)["start"].split))

    def _give(self, task, pull, count, length, seconds):
        if self._is_dead:
            return
        packed, task["left"] = self._sim.pack(task["left"][:count], length), task["left"][count:]
        self._sent += packed.nbytes
        if ended := not task["left"]:
            self._tasks.pop(pull.task, None)
        self._end_step(Output(pull.task, [packed], True, ended, seconds, 0, 0, b""))

    def _end_step(self, message):
        self._say(message)
        self._is_busy = False
        self._take_step()


class _Reader:
    """Runs `body`, a generator that yields each wish and is sent its answer, or yields None to
    sleep until `wake`."""

    def __init__(self, simulation, segment, body):
        self._sim, self._body, self._sleeps = simulation, body, False
        simulation.tell(events.Opened(self, 0, segment, 0, StreamPosition()))

    def receive(self, answer):
        if not answer.is_closed:
            self.go_on(answer.value)

    def go_on(self, value=None):
        wish = self._body.send(value)
        self._sleeps = wish is None
        if wish is not None:
            self._sim.tell(wish)

    def wake(self):
        if self._sleeps:
            self.go_on()

    def stop(self):
        self._sim.tell(events.Closed(self))


class _Source:
    def __init__(self, simulation, runner, segment):
        self._sim, self._runner, self._segment = simulation, runner, segment
        self._reader = self._size = None
        if segment.upstream is not None:
            self._reader = _Reader(simulation, segment.upstream, self._cut_blocks())
            self._reader.go_on()

    def cut(self, start, size):
        if self._reader is None:
            split = self._segment.splitter.take(size)
            self._sim.tell(events.Supplied(self._runner, split))
        else:
            self._size = size
            self._reader.wake()

    def _cut_blocks(self):
        held = []
        while True:
            while self._size is None:
                yield None
            split = None if held else (yield events.WantsBlock(self._reader))
            if split is not None and split.kind == DATA:
                held = self._sim.unpack(split)
            if held:
                part, held = held[: self._size * BATCH], held[self._size * BATCH :]
                packed = self._sim.pack(part, -(-len(part) // BATCH))
                split = Split(packed, packed.length)
            self._size = None
            self._sim.tell(events.Supplied(self._runner, split))

    def stop(self):
        if self._reader is not None:
            self._reader.stop()


class _SerialWorker:
    """It costs no time. It batches its input, or takes turns among an interleave's streams."""

    def __init__(self, simulation, state, segment):
        self._sim, self._state = simulation, state
        self._pulls, self._made, self._fatal = deque(), [], None
        [exchange] = (node for node in segment.serial.walk() if not node.inputs)
        upstream = exchange._segment
        self._group = 1 if upstream.kind is SegmentKind.INTERLEAVE else BATCH
        body = self._interleaved(upstream.cycle) if self._group == 1 else self._batched()
        self._reader = _Reader(simulation, upstream, body)
        self._reader.go_on()

    def receive(self, sent):
        self._pulls += (message for message in sent if isinstance(message, messages.Pull))
        self._reader.wake()

    def stop(self):
        self._reader.stop()

    def _batched(self):
        yield from self._send()
        while not self._fatal and (numbers := (yield from self._read(None))):
            self._made += numbers
            yield from self._send()
        yield from self._send(ends=True)

    def _interleaved(self, cycle):
        yield from self._send()
        slots, has_more = deque([None] * cycle), True
        while slots and not self._fatal:
            slot = slots.popleft()
            if slot is None and has_more:
                stream = yield events.WantsStream(self._reader)
                slot, has_more = stream and (stream.handle, deque()), stream is not None
            if slot is None:
                continue
            if not slot[1]:
                yield from self._send()
                slot[1].extend((yield from self._read(slot[0])))
            slots.append(slot if slot[1] else None)
            self._made += [slot[1].popleft()] if slot[1] else []
        yield from self._send(ends=True)

    def _read(self, handle):
        packed = yield events.WantsBlock(self._reader, handle)
        if packed is not None and packed.kind == FATAL:
            self._fatal = packed
        return self._sim.unpack(packed) if packed and packed.kind == DATA else []

    def _send(self, ends=False):
        """Gives all that it has made, and waits until it has credit for more."""
        while True:
            while not self._pulls:
                yield None
            pull, group = self._pulls[0], self._group
            whole = len(self._made) if ends else len(self._made) // group * group
            in_bytes = -(-pull.nbytes // (group * self._sim.element_bytes))
            count = min(whole, group * min(pull.elements, in_bytes))
            if not (count or ends):
                return
            part, self._made = self._made[:count], self._made[count:]
            blocks = [self._sim.pack(part, -(-count // group))] if count else []
            is_last = ends and not self._made
            blocks += [self._fatal] if is_last and self._fatal else []
            output = Output(self._pulls.popleft().task, blocks, True, is_last, 0.0, 0, 0, b"")
            self._sim.tell(events.Heard(self._state, output))
            while is_last:
                yield None


def print_table(seconds=30, counts=(16, 64, 256)):
    print("| Pipeline | Costs |", " | ".join(f"{count} workers" for count in counts), "|")
    rows = [(name, costs, True) for name in PIPELINES for costs in list(COSTS)[1:]]
    for name, costs, ordered in [*rows, *(("interleave", c, False) for c in list(COSTS)[1:])]:
        runs = [Simulation(name, n, costs, seconds, ordered=ordered).run() for n in counts]
        cells = [f"{100 * run.steady_share:.0f} ({100 * run.busy_share():.0f})" for run in runs]
        title = f"`{name}`" + ("" if ordered else ", `ordered=False`")
        print(f"| {title} | {costs} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    print_table()
