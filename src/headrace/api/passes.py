"""The loader for a pass that Headrace makes itself, such as to write data or to summarise it."""

from collections.abc import Generator
from typing import Any, TypeVar

from headrace.api.dataset import Dataset
from headrace.api.loading.loader import Loader
from headrace.data.blocks import Block, raising
from headrace.graph.context.run import Run
from headrace.graph.context.scope import Scope
from headrace.graph.traits import look_at_sources

T = TypeVar("T")


def pass_over(dataset: Dataset[T], **options: Any) -> Loader[T]:
    """As `prefetch`. Nobody trains on it, so one rank may well read all of the data."""
    loader = dataset.prefetch(**options)
    loader._driver.warns_of_ranks = False
    return loader


def blocks_of(dataset: Dataset[Any], workers: int | None) -> Generator[Block, None, None]:
    """Epoch 0 as the stages made it, which spares a table the making of its rows."""
    with pass_over(dataset, workers=workers) as loader, Scope() as scope:
        if loader._driver.options.is_inline:
            look_at_sources(dataset._node.output)
            yield from raising(scope.entering(dataset._node.stream(Run(scope))))
        else:
            yield from raising(loader._driver.receiver_at_start().blocks())
