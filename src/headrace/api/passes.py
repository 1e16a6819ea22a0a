"""The loader for a pass that Headrace makes itself, such as to write data or to summarise it."""

from collections.abc import Iterator
from typing import Any, TypeVar

from headrace.api.dataset import Dataset
from headrace.api.loading.loader import Loader
from headrace.data.blocks import Block, raising

T = TypeVar("T")


def pass_over(dataset: Dataset[T], **options: Any) -> Loader[T]:
    """As `prefetch`. Nobody trains on it, so one rank may well read all of the data."""
    loader = dataset.prefetch(**options)
    loader._driver.warns_of_ranks = False
    return loader


def blocks_of(loader: Loader[Any]) -> Iterator[Block]:
    """An epoch as the workers made it, which spares a table the making of its rows."""
    return raising(loader._driver.receiver_at_start().blocks())
