"""The device transfers that `prefetch(to=...)` can ask for: to torch tensors or JAX arrays."""
