"""Loading ahead of the work."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_AHEAD = 2
"""One batch is ready while the next is made."""


def ahead[T](load: Callable[[int], T], indices: Iterable[int]) -> Iterator[T]:
    """`map(load, indices)`, computed on another thread while the caller works."""
    with ThreadPoolExecutor(1, "loader") as thread:
        coming: deque[Future[T]] = deque()
        for index in indices:
            coming.append(thread.submit(load, index))
            if len(coming) > _AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
