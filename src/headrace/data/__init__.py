"""Elements as the engine holds them: blocks, trees of leaves, stacks of them, and keys.

Nothing here knows of pipelines.
"""
