"""A program that was written against a release keeps working."""

from interface import pinned, present


def test_the_interface_is_the_pinned_one():
    promised, found = pinned(), present()
    assert not sorted(promised - found), "these are promised, and must stay"
    assert not sorted(found - promised), "these are new: run tests/promises/interface.py to promise them"
