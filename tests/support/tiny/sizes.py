"""The sizes that every family shares."""

WIDTH = 32  # hidden size of every text encoder and transformer
HEADS = dict(num_attention_heads=2, attention_head_dim=16)
DEPTH = 4  # blocks per list: enough to leave a middle for a block cache to skip
