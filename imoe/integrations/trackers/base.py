"""What the trackers share: a config without secrets, and what happens when one fails."""

import importlib.util
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from imoe.config.dump import to_plain
from imoe.errors import UserError
from imoe.logs import logger
from imoe.storage import redact

_SECRET_KEY = re.compile(r'(.*_)?(api_key|password|secret|secret_key|access_key|hf_token)', re.IGNORECASE)


class TrackedRun(ABC):
    """One run in a tracker. Until it is opened, and after a failure, it drops what it is given."""

    _title: str
    _package: str  # Also the name of imoe's extra.
    _is_open = False

    def require_package(self) -> None:
        """Raise ``UserError`` unless the tracker's package is installed. It is not imported."""
        spec = importlib.util.find_spec(self._package)
        if spec is None or spec.origin is None:  # A tracker's own output folder may have that name.
            raise UserError(f"Logging to {self._title} needs: pip install 'imoe[{self._package}]'")

    def open(self, run_id: str | None, iteration: int, config: Mapping[str, Any], work_dir: Path) -> str:
        """Start a run, or continue ``run_id`` after ``iteration``, and return its id."""
        try:
            run_id = self._open(run_id, iteration, _without_secrets(to_plain(config)), work_dir)
        except Exception as error:  # A tracker passes on those of its backends, such as a database's.
            raise UserError(f'Cannot open a run in {self._title}: {redact(str(error))}') from None
        self._is_open = True
        return run_id

    def log(self, iteration: int, values: Mapping[str, float]) -> None:
        self._attempt(self._log, iteration, values)

    def log_media(self, iteration: int, path: str, kind: str, value: Any) -> None:
        """``path`` is ``NAME/iter_N``. ``kind`` is image, histogram, table or text."""
        self._attempt(self._log_media, iteration, path, kind, value)

    def close(self, failed: bool, killed: bool) -> None:
        self._attempt(self._close, failed, killed)
        self._is_open = False

    def _attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        """The trackers' clients retry by themselves, for minutes, so a failure is not tried again."""
        if not self._is_open:
            return
        try:
            action(*arguments)
        except Exception as error:
            self._is_open = False
            reason = redact(str(error)).rstrip('.')
            logger.warning(f'Cannot log to {self._title}: {reason}. The run goes on without it.')

    @abstractmethod
    def _open(self, run_id: str | None, iteration: int, config: dict[str, Any], work_dir: Path) -> str: ...

    @abstractmethod
    def _log(self, iteration: int, values: Mapping[str, float]) -> None: ...

    @abstractmethod
    def _log_media(self, iteration: int, path: str, kind: str, value: Any) -> None: ...

    @abstractmethod
    def _close(self, failed: bool, killed: bool) -> None: ...


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            str(key): '***' if _SECRET_KEY.fullmatch(str(key)) else _without_secrets(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) else value
