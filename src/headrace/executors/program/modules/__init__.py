"""The state that lives in modules, libraries and the process, and in no object of the pipeline.

The trainer reads it with `libraries.py`, `patches.py`, `plugins.py` and `settings.py`. A worker
hears of each import through `imports.py`, and then applies `variables.py` and `constants.py`.
"""
