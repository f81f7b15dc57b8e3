"""Temporary changes to process-wide settings, for calls that may overlap."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any


def share_between_threads(
    create_context: Callable[[], AbstractContextManager],
) -> Callable[[], Any]:
    """Enter the context when its first user arrives, and exit it when the last one leaves."""
    lock, stack, user_count = threading.Lock(), ExitStack(), 0

    @functools.wraps(create_context)
    @contextmanager
    def enter_shared_context() -> Iterator[None]:
        nonlocal user_count
        with lock:
            if not user_count:
                stack.enter_context(create_context())
            user_count += 1
        try:
            yield
        finally:
            with lock:
                user_count -= 1
                if not user_count:
                    stack.close()

    return enter_shared_context
