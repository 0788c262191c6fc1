"""Running Impasto's processes on a Ray cluster. No other package imports Ray."""
