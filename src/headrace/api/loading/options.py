"""The arguments of `prefetch`: their checks, their defaults, and the executor that they ask for."""

from __future__ import annotations

from typing import Any, NamedTuple

from headrace.executors.inline import InlineExecutor
from headrace.executors.ray import cluster
from headrace.graph.context import global_generators
from headrace.graph.node import Node
from headrace.protocol.executor import Executor
from headrace.protocol.messages import Limits, Settings
from headrace.support import modules
from headrace.support.arguments import byte_count, seconds, whole_number
from headrace.support.system import machine

MOST_WORKERS = 1024


class PrefetchOptions(NamedTuple):
    size: int | None = None
    memory: int | None = None
    workers: int | None = None
    mode: str = "process"
    ordered: bool = True
    timeout: float | None = None

    @classmethod
    def checked(
        cls, size: Any, *, memory: Any, workers: Any, mode: str, ordered: bool, timeout: Any
    ) -> PrefetchOptions:
        if isinstance(size, str):
            raise TypeError(
                f"prefetch's size counts elements, but got {size!r}. For bytes, write "
                f"prefetch(memory={size!r})."
            )
        if mode not in ("process", "thread", "ray"):
            raise ValueError(
                f'Expected "ray", "process" or "thread" as prefetch\'s mode, but got {mode!r}.'
            )
        size = None if size is None else whole_number(size, "prefetch's size", 1)
        memory = None if memory is None else byte_count(memory, "prefetch's memory")
        workers = None if workers is None else whole_number(workers, "prefetch's workers", 0)
        timeout = None if timeout is None else seconds(timeout, "prefetch's timeout")
        if (workers or 0) > MOST_WORKERS:
            raise ValueError(
                f"Expected at most {MOST_WORKERS} workers, but got {workers}. For many calls "
                "that wait on I/O, use map(fn, concurrency=...)."
            )
        if modules.imports.depth:
            workers = 0  # Its own workers would import this module too, and so on for ever.
        return cls(size, memory, workers, mode, ordered, None if workers == 0 else timeout)

    @property
    def is_inline(self) -> bool:
        return self.workers == 0

    @property
    def is_on_ray(self) -> bool:
        return self.mode == "ray" and not self.is_inline

    def prepare_for(self, pipeline: Node) -> None:
        """Threads cannot run a stage that sets the global random generators, which they share."""
        if self.mode != "thread" or self.is_inline:
            return
        for node in pipeline.walk():
            if node.traits.seeds_globals:
                reason = 'prefetch has mode="thread"'
                raise ValueError(global_generators.no_threads(node.name, reason))
        global_generators.thread_mode_is_used = True

    def limits(self) -> Limits:
        host = cluster if self.is_on_ray else machine
        return Limits(host.usable_cores(), host.default_memory())

    def settings(self) -> Settings:
        """With the defaults that the machine or the cluster gives at present."""
        limits = self.limits()
        return Settings(
            self.size,
            self.memory or limits.memory,
            adaptive=self.size is None and self.memory is None,
            workers=self.workers,
            most_workers=self.workers or limits.cores,
            sharing=machine.sharing(memory=self.memory is None, cores=not self.is_on_ray),
        )

    def start_executor(self, settings: Settings) -> Executor:
        """Each executor takes long to import, and Ray is optional. So only the one is imported."""
        if self.is_inline:
            return InlineExecutor()
        if self.mode == "thread":
            from headrace.executors.threads import ThreadExecutor

            return ThreadExecutor(settings)
        if self.mode == "process":
            from headrace.executors.process.executor import ProcessExecutor

            return ProcessExecutor(settings)
        cluster.connected_ray()
        from headrace.executors.ray.executor import RayExecutor

        return RayExecutor(settings)
