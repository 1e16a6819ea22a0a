"""`local_cache=`: the bytes of remote files, kept on a local disk for all processes and runs.

`cache` stands before each fetch. `names` tells one version of one file from all others, `chunks` is
the format on disk, and `space` keeps the folder within its bound. Whatever is wrong in the folder
costs a fetch, and never an error or a wrong byte.

Users keep the folder between releases. Any change to `names`, `chunks` or the ledger of `space`
needs a new `cache.FOLDER`, whose name holds the format's version.
"""
