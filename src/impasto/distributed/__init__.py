"""Parallelism over several ranks: the degrees, process groups, and the sharding of sequences and weights."""
