"""What a request would cost: its peak memory, and its longest uninterruptible call."""
