"""Reads a TFRecord dataset in each of the ways that the engine does, to compare them."""

import numpy as np

from headrace.data.blocks import Failure
from headrace.graph.context.run import Run
from headrace.graph.context.scope import Scope


def node_of(dataset):
    return dataset._node


def new_run(**options):
    return Run(Scope(), **options)


def plain(value):
    """`value` in a form that `==` compares in full: dtypes, shapes and the bits of NaNs."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        contents = value.tolist() if value.dtype == object else value.tobytes()
        return type(value), value.dtype, value.shape, contents
    return value


def outcomes(blocks):
    """`(key, element)` for each element, with its error in place of one that failed."""
    found = []
    for block in blocks:
        assert len(block) > 0
        elements = [block.error] if isinstance(block, Failure) else block.rows()
        found += zip(block.keys.tolist(), elements, strict=True)
    return found


def streamed(dataset):
    """The elements, with an error in place of each that failed."""
    return [element for _, element in outcomes(node_of(dataset).stream(new_run()))]


def splits_of(node, count):
    splitter = node.splitter()
    return [split[:2] for split in iter(lambda: splitter.take(count), None)]


def by_splits(node, count, run):
    found = []
    for contents, size in splits_of(node, count):
        part = outcomes(node.read_split(contents, run))
        assert len(part) == size
        found += part
    return found


def comparable(found):
    return [
        (key, repr(item) if isinstance(item, Exception) else plain(item)) for key, item in found
    ]


def read_every_way(dataset):
    """What `streamed` gives for a new dataset of plain files, once all other ways agree with it."""
    node, run = node_of(dataset), new_run()
    found = outcomes(node.stream(run))
    expected = comparable(found)
    assert [key for key, _ in found] == list(range(len(found)))
    assert comparable(outcomes(node.stream(new_run(block_bytes=1)))) == expected
    for count in (1, 3, 1000):
        assert comparable(by_splits(node, count, run)) == expected
    assert node.sequential

    assert node.length() == len(found)
    assert comparable(by_splits(node, 3, run)) == expected
    order = np.random.default_rng(0).permutation(2 * len(found)) // 2
    for reading in (run, new_run(block_bytes=200)):
        assert comparable(outcomes(node.read(order, reading))) == [expected[i] for i in order]
    return [element for _, element in found]
