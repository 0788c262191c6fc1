"""The LoRAs and plans that an admin adds while the server runs."""
