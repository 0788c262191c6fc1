"""The classes of proxies. A pipeline must take each for the class of the part that it stands for."""

import functools
from typing import Any

from impasto.utils.tensors import Kwargs


def proxy_class(stock: type, members: Kwargs) -> type:
    """Return a subclass with these members that has the name of `stock`, and is equal to it.

    Pipelines check their parts by `isinstance`, by the class's name, and by `type(part) == SomeClass`.
    """
    members = members | {"__module__": stock.__module__, "_stock_class": stock}
    return _equal_to_stock(type(stock))(stock.__name__, (stock,), members)


@functools.cache
def _equal_to_stock(metaclass: Any) -> type[type]:
    def stock(cls: Any) -> Any:
        return vars(cls).get("_stock_class", cls) if isinstance(cls, type) else cls

    members = {
        "__eq__": lambda cls, other: stock(cls) is stock(other),
        "__hash__": lambda cls: type.__hash__(stock(cls)),
    }
    return type("ProxyClass", (metaclass,), members)
