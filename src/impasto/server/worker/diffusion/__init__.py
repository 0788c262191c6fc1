"""The service that puts one engine behind the worker. Only the worker imports it."""
