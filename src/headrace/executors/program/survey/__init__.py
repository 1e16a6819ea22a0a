"""Finds the variables, of modules and of classes, that a worker must be given.

Those that the pipeline's code names are *needed*, and `code.py` finds them. Code can also reach a
variable in ways that do not show, as through `getattr` or the name of a module in a config. So
`unnamed.py` adds all other variables of the user's modules, if they are *light*. Both fill the
table of `table.py`.
"""
