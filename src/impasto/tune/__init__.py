"""Fitting and scoring forecast plans."""
