"""How messages and their tensors get from one process to another."""
