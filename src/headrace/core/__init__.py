"""Nodes, blocks, trees, keyed randomness and errors. Nothing here knows an operator."""
