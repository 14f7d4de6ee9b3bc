"""A cache that is bounded by the memory that its values take, for rows that share an image or a video."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """The values that were used last, up to a total weight. The last `fewest` stay whatever they weigh."""

    def __init__(self, most: int, weigh: Callable[[Value], int] = lambda _: 1, fewest: int = 0) -> None:
        self._most, self._weigh, self._fewest = most, weigh, fewest
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._weight = 0
        self._lock = threading.RLock()  # Two runs may share a process, and making one value may need another.

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Return the value that is kept under this key, or else make it and keep it. An error is not kept."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
            value = self._values[key] = make()
            self._weight += self._weigh(value)
            while self._weight > self._most and len(self._values) > self._fewest:
                self._weight -= self._weigh(self._values.popitem(last=False)[1])
            return value
