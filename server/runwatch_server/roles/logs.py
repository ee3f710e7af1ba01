"""A service's log, on standard error: as text, or as one JSON object a line."""

import json
import logging
import os
from datetime import UTC, datetime

from runwatch._model.masking import mask_text

# The logger for a service's status messages, which have no level or time unless the log is JSON.
news = logging.getLogger("runwatch_server")


def is_json() -> bool:
    return os.environ.get("RUNWATCH_LOG_FORMAT", "").strip() == "json"


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if is_json() else _Text("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    handler.addFilter(_WithoutRepeats())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    news.setLevel(logging.INFO)


class _WithoutRepeats(logging.Filter):
    """Lets each aiokafka message through once a minute. While a broker is down, it logs a hundred a second."""

    def __init__(self) -> None:
        self._minute, self._said = 0, set[str]()

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("aiokafka"):
            return True
        if (minute := int(record.created // 60)) != self._minute:
            self._minute, self._said = minute, set()
        is_new = (message := record.getMessage()) not in self._said
        self._said.add(message)
        return is_new


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return mask_text(record.getMessage() if record.name == news.name else super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": mask_text(record.getMessage()),
        }
        if record.exc_info:
            line["exception"] = mask_text(self.formatException(record.exc_info))
        return json.dumps(line)
