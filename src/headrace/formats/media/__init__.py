"""Decoders of images, video and sound."""
