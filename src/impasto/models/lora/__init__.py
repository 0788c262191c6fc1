"""LoRAs: finding their files, reading them, and applying them to a loaded model."""
