"""The replica pool: it starts, watches and scales the workers, and balances jobs among them."""
