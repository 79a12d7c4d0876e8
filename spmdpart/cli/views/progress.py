"""A line of status during long work. It follows what the library logs meanwhile, such as the mesh that it tries."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def working(message: str) -> Iterator[None]:
    """On standard error, if that is a terminal. Otherwise it costs nothing, not even an import."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from spmdpart.cli.views.console import one_line

    class Following(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            line.update(task, description=one_line(f"{message}: {record.getMessage()}"))

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    line = Progress(*columns, console=Console(stderr=True), transient=True)
    task, handler, log = line.add_task(message, total=None), Following(), logging.getLogger("spmdpart")
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with line:
            line.console.show_cursor()  # or a signal would leave the terminal without one
            yield
    finally:
        log.removeHandler(handler)
