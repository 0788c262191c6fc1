"""`fast_imports` pauses garbage collection, and freezes only after a large import."""

import gc
import sys

import pytest

from impasto.utils.libraries import fast_imports


@pytest.mark.parametrize(("modules", "freeze", "freezes"), [(1000, True, 1), (1000, False, 0), (3, True, 0)])
def test_only_a_large_import_is_frozen(modules, freeze, freezes, monkeypatch):
    calls = []
    monkeypatch.setattr(gc, "freeze", lambda: calls.append(True))
    with fast_imports(freeze=freeze):
        assert not gc.isenabled()
        for number in range(modules):
            monkeypatch.setitem(sys.modules, f"imported_{number}", sys)
    assert gc.isenabled()
    assert len(calls) == freezes


def test_a_failed_import_restores_the_collector_as_it_was():
    with fast_imports():
        with pytest.raises(ImportError), fast_imports():
            raise ImportError
        assert not gc.isenabled()
    with pytest.raises(ImportError), fast_imports():
        raise ImportError
    assert gc.isenabled()
