"""The server's log on standard error, as text or as one JSON object a line."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime

from llamasrv.server.settings import ServerOptions


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


class TextFormat(logging.Formatter):
    """Formats a record as time, level and message, and then its `fields` as name=value."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        return f"{_time(record)} {record.levelname} {record.message}{fields}"


class JsonFormat(logging.Formatter):
    """Formats a record and its `fields` as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname.lower(), "logger": record.name}
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps({**line, "message": record.getMessage(), **getattr(record, "fields", {}), **trace})


def configure_log(options: ServerOptions) -> None:
    """Send the log to standard error, at the level and in the format that `options` give.

    Other libraries stay at warnings whatever the level, as their debug lines quote responses and headers.
    """
    level = logging.getLevelNamesMapping()[options["log_level"].upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormat() if options["log_format"] == "json" else TextFormat())
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler])
    logging.getLogger("llamasrv").setLevel(level)
    # llama.cpp logs ordinary settings at every load.
    logging.getLogger("llamasrv.native").setLevel(logging.WARNING if level == logging.INFO else level)
