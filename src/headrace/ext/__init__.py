"""The public way to add a file format or a stateful operator, and to test it.

What is made with these is written row by row, and gets workers, shuffling and exact resume.
"""

from headrace.ext.checking import check
from headrace.ext.readers import index_files, stream_files
from headrace.ext.scanning import scan

__all__ = ["check", "index_files", "scan", "stream_files"]
