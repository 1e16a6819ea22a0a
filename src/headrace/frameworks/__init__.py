"""What Headrace knows of torch, JAX and the launchers of distributed jobs."""
