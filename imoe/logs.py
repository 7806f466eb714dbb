"""Where the messages of the ``imoe`` logger go."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

logger = logging.getLogger('imoe')


class _Console(logging.Handler):
    """Looks the stream up each time, since the progress bar and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        prefix = f'{record.levelname.lower()}: ' if warning else ''
        with suppress(OSError):  # A closed pipe or terminal is no reason to end a run.
            print(prefix + self.format(record), file=sys.stderr if warning else sys.stdout, flush=True)


def log_to_console(level: str = 'INFO') -> None:
    logger.setLevel(level)
    if not any(isinstance(handler, _Console) for handler in logger.handlers):
        logger.addHandler(_Console())


@contextmanager
def logging_to_file(path: Path) -> Iterator[None]:
    """Append the messages to ``path``, and the exception that ends the block too."""
    handler = logging.FileHandler(path, encoding='utf-8')
    handler.setFormatter(logging.Formatter('%(asctime)s %(levelname)s %(message)s', '%Y-%m-%d %H:%M:%S'))
    logger.addHandler(handler)
    try:
        yield
    except BaseException as error:
        expected = type(error).__module__.startswith('imoe.')
        trace = None if expected else sys.exc_info()
        handler.handle(logger.makeRecord('imoe', logging.ERROR, '', 0, str(error), (), trace))
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()
