"""`headrace inspect`: finds the datasets at a path, reads some of each, and describes them."""
