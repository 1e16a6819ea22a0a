"""Sources that add fields of their own, which the other inputs of a mix then need too."""

from headrace.graph.node import Node


class Labelling(Node):
    has_labels = False

    def alike(self, other: Node) -> Node:
        """`other`, with elements that stack into one batch with those of this source."""
        raise NotImplementedError


def labelling_source(node: Node) -> Labelling | None:
    """The source whose labels the elements of `node` have. After a `map`, nobody can tell."""
    while node.traits.only_chooses and node.inputs:
        node = node.inputs[0]
    return node if isinstance(node, Labelling) and node.has_labels else None


def made_alike(inputs: list[Node]) -> list[Node]:
    source = next(filter(None, map(labelling_source, inputs)), None)
    return inputs if source is None else list(map(source.alike, inputs))
