"""The `Loader`: the consumer's side of a running pipeline.

    Loader --> Receiver --> LoaderIterator --> your loop

The loader chooses where each pass starts, and loads the plan into its executor. A receiver takes
one pass's blocks from that executor, and always knows the position of the last element taken.
"""
