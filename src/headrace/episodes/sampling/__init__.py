"""Samples drawn from episodes: `steps` and `anchors`, and their order under a buffered shuffle."""
