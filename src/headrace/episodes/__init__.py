"""Episodes of steps, samples drawn from them, and the formats that hold them."""
