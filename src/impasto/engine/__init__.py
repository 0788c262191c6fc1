"""Jobs, the device loop and the seam."""
