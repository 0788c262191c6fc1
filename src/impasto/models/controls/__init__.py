"""What is attached to a model when it loads: ControlNets, IP-Adapters and textual inversions."""
