"""Where weights are kept: estimating memory, and offloading to the host."""
