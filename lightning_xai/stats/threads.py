"""Our own arithmetic between the calls of a model.

NumPy's and torch's threads each spin for a while after their work, and take the cores from the other's.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_pools = cache(ThreadpoolController)


def one_blas_thread() -> Any:
    """Return a context in which NumPy starts no threads."""
    return _pools().limit(limits=1, user_api="blas")


@contextmanager
def one_torch_thread() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """A context in which torch starts no threads. It yields the maker of one in which all is as before."""
    with _pools().limit(limits=1, user_api="openmp") as limiter:

        @contextmanager
        def as_before() -> Iterator[None]:
            limiter.restore_original_limits()
            try:
                yield
            finally:
                _pools().limit(limits=1, user_api="openmp")

        yield as_before
