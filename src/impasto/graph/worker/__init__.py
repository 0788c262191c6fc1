"""What runs in a stage's process."""
