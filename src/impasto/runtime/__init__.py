"""Starting, watching and talking to Impasto's own processes, on this machine or on the nodes of a Ray cluster.

`ipc` has the frames and typed channels, `process` the parent's side, `child` the child's side, and `rank_group` the
processes of a group of ranks. Nothing here imports torch, and only `ray/` imports Ray.
"""
