"""Logs of the long-running commands: one JSON object a line, on stderr."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import structlog

from slipway_operator.worker.settings import writing_to


class _LossyFile(io.FileIO):
    """A full disk must not fail the code that only wanted to log."""

    def write(self, data: Any, /) -> int:
        with suppress(OSError):
            super().write(data)
        return len(data)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Send the built-in worker's log to a file, since the terminal shows progress."""
    before = structlog.get_config()
    root = logging.getLogger()
    handlers = root.handlers
    with writing_to(path):
        raw = _LossyFile(path, "a")
    with io.TextIOWrapper(raw, "utf-8", line_buffering=True) as file:
        root.handlers = []
        log_as_json(file)
        try:
            yield
        finally:
            structlog.configure(**before)
            root.handlers = handlers


def log_as_json(stream: TextIO | None = None) -> None:
    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*shared, structlog.processors.JSONRenderer()],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.PrintLoggerFactory(stream or sys.stderr),
    )
    handler = logging.StreamHandler(stream)
    renderers = [structlog.stdlib.ProcessorFormatter.remove_processors_meta, structlog.processors.JSONRenderer()]
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(foreign_pre_chain=shared, processors=renderers))  # type: ignore[arg-type]
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    # A failed activity is logged once, with its resource, by the interceptor.
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)
