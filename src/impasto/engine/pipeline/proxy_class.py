"""The classes of proxies. A pipeline must take each for the class of the part that it stands for."""

import functools
from typing import Any

from impasto.utils.tensors import Kwargs


def proxy_class(stock: type, members: Kwargs) -> type:
    """Return a subclass with these members that has the name of `stock`, and is equal to it.

    Pipelines check their parts by `isinstance`, by the class's name, and by `type(part) == SomeClass`.
    """
    members = members | {"__module__": stock.__module__, "_stock_class": _stock_of(stock)}
    return _equal_to_stock(type(stock))(stock.__name__, (stock,), members)


def _stock_of(cls: Any) -> Any:
    return vars(cls).get("_stock_class", cls) if isinstance(cls, type) else cls


@functools.cache
def _equal_to_stock(metaclass: Any) -> type[type]:
    members = {
        "__eq__": lambda cls, other: _stock_of(cls) is _stock_of(other),
        "__hash__": lambda cls: type.__hash__(_stock_of(cls)),
    }
    return type("ProxyClass", (metaclass,), members)
