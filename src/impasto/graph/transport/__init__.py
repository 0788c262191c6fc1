"""Moving messages and their tensors along a graph's edges.

A message is MessagePack (`codec`) on the Unix socket of an `edge`, and its tensors cross separately, by a `relay`.
"""
