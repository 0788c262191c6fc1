"""Sharing devices among models, each of which is resident, asleep in host memory, or unloaded."""
