"""The services that put a stage graph behind the worker. Only the worker imports them."""
