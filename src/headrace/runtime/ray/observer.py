"""Statistics whose advice goes by the cluster's CPUs and store, and not by the trainer's."""

from __future__ import annotations

from headrace.core.errors import PipelineError
from headrace.runtime.diagnosis.facts import Facts
from headrace.runtime.diagnosis.observer import Observation
from headrace.runtime.ray import cluster


class ClusterObservation(Observation):
    def _facts(self) -> Facts:
        try:
            cores, memory = cluster.usable_cores(), cluster.default_memory()
        except PipelineError:  # the connection has ended since
            cores, memory = self.settings.most_workers, self.settings.memory
        return super()._facts()._replace(cores=cores, available_memory=memory)
