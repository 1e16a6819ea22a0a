"""Episodes in a cache's file. Images, sounds and video go there as they are encoded.

Scaled frames are the exception. They are stored as pixels, so that reading one decodes nothing.

This package registers `Episode` with `cache/disk_values.py`. Plain columns are stored as arrays. A
column of media is stored as stretches that each have one source, and comes back as a lazy column
that decodes from the mapped file. So a cached episode needs none of its original files.
"""

from headrace.cache.disk_values import register
from headrace.episodes.episode import Episode
from headrace.episodes.on_disk.reading import put_together
from headrace.episodes.on_disk.writing import take_apart

register(Episode, "episode", take_apart, put_together)
