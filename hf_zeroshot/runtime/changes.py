"""Changing an object for the length of a call."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def changed(target: object, **attributes: object) -> Iterator[None]:
    """Sets attributes on the instance, and afterwards leaves it as it was."""
    before = {name: value for name, value in vars(target).items() if name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(target).pop(name, None)
        vars(target).update(before)
