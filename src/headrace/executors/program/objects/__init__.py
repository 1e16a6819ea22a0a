"""How each kind of object that pickle gets wrong is taken apart and rebuilt.

`reducing.py` and `definitions.py` choose the way, and `rebuilding.py` has what a worker then calls.
Each other module serves one kind, such as open files or random generators.
"""
