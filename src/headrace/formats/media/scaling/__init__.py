"""Cropping and scaling of images. Sizes are (height, width), and boxes (top, left, height, width).

`geometry` works out which pixels go where, `resampling` has a library do the arithmetic, and
`resize` puts the two together.
"""
