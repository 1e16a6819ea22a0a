"""Statistics whose advice goes by the cluster's CPUs and store, and not by the trainer's."""

from __future__ import annotations

from headrace.diagnosis.facts import Facts
from headrace.diagnosis.observer import Observation
from headrace.executors.ray import cluster
from headrace.support.errors import PipelineError


class ClusterObservation(Observation):
    def _facts(self) -> Facts:
        try:
            cores, memory = cluster.usable_cores(), cluster.default_memory()
        except PipelineError:  # the connection has ended since
            cores, memory = self.settings.most_workers, self.settings.memory
        return super()._facts()._replace(cores=cores, available_memory=memory)
