"""The one context that holds what each thread has for itself."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

_T = TypeVar("_T")
_context = threading.local()
_numbers = itertools.count()


class PerThread(Generic[_T]):
    """A variable of the context, declared in the module that gives it its meaning.

    A `ContextVar` would pass its value on to the program's tasks, and in newer Python its threads.
    """

    def __init__(self, default: _T) -> None:
        self._name, self._default = str(next(_numbers)), default

    @property
    def value(self) -> _T:
        return getattr(_context, self._name, self._default)

    @value.setter
    def value(self, value: _T) -> None:
        setattr(_context, self._name, value)

    @contextmanager
    def set_to(self, value: _T) -> Iterator[None]:
        before, self.value = self.value, value
        try:
            yield
        finally:
            self.value = before
            if before is self._default:  # A variable that is used only once leaves nothing behind.
                delattr(_context, self._name)
