"""Moving messages and their tensors along a graph's edges.

`link` is the sending end of an edge and `port` the receiving end. A message is MessagePack on a Unix socket (`codec`),
and its tensors cross separately, by a `relay`.
"""
