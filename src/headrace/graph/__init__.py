"""What a pipeline is made of: nodes, their traits, and the interfaces that they implement.

The layers that run a pipeline know operators only through this package.
"""
