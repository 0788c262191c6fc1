"""The report of `impasto tune`: one HTML file that holds all its media, and makes no requests."""

from impasto.tune.report.page import render

__all__ = ["render"]
