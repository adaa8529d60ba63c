"""Ctrl-C, a closed terminal and `kill`, taken alike."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signalled(KeyboardInterrupt):
    def __init__(self, number: int):
        self.exit_status = 128 + number


@contextmanager
def handling_interrupts(handle: Callable[[int], None], *, then_ignore: bool = False) -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in _SIGNALS if in_main and signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda caught, _: handle(caught)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if then_ignore else handler)


def signals_as_interrupts() -> AbstractContextManager[None]:
    """Raises Signalled in the block. Afterwards signals are ignored, since the tidying up has begun."""

    def interrupt(number: int) -> None:
        raise Signalled(number)

    return handling_interrupts(interrupt, then_ignore=True)
