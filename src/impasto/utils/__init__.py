"""Helpers that know nothing about models or requests."""
