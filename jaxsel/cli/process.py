"""Process-wide settings of the command: signals, output encoding and native thread pools."""

import io
import os
import signal
import sys
import threading

from jaxsel.limits import count_cores

TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def install_exit_handlers() -> None:
    """Exit at once on SIGINT and SIGTERM. Linux discards them for a PID 1 that has no handler."""
    # A Python handler runs only after a native call returns, but the C handler writes the signal's
    # number to the wakeup pipe immediately.
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    signal.set_wakeup_fd(write_descriptor)
    for number in TERMINATION_SIGNALS:
        signal.signal(number, lambda number, frame: os._exit(128 + number))
    threading.Thread(target=_exit_on_signal, args=[read_descriptor], daemon=True).start()


def _exit_on_signal(read_descriptor: int) -> None:
    while True:
        if (number := os.read(read_descriptor, 1)[0]) in TERMINATION_SIGNALS:
            os._exit(128 + number)


def set_output_encoding() -> None:
    """Write redirected output as UTF-8. Windows would use a code page without Greek letters."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def limit_native_threads() -> None:
    """Size the thread pools of XLA and BLAS, which ignore CPU quotas. Call before they load."""
    if (core_count := count_cores()) < (os.cpu_count() or 1):
        for variable in ("PJRT_NPROC", "OMP_NUM_THREADS"):
            os.environ.setdefault(variable, str(core_count))
