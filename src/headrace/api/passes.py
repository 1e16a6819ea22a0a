"""The loader for a pass that Headrace makes itself, such as to write data or to summarise it."""

from typing import Any, TypeVar

from headrace.api.dataset import Dataset
from headrace.api.loading.loader import Loader

T = TypeVar("T")


def pass_over(dataset: Dataset[T], **options: Any) -> Loader[T]:
    """As `prefetch`. Nobody trains on it, so one rank may well read all of the data."""
    loader = dataset.prefetch(**options)
    loader._driver.warns_of_ranks = False
    return loader
