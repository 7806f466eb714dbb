"""What all adapters share: how a class of MMEngine's is checked and built, and where it logs."""

import inspect
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.logging import MMLogger

from imoe.errors import UserError
from imoe.logs import logger


class _ToRunLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger.log(record.levelno, record.getMessage())


def redirect_logger() -> MMLogger:
    """Send what ``print_log`` and the current ``MMLogger`` are given to imoe's log."""
    if not MMLogger.check_instance_created('imoe'):
        MMLogger.get_instance('imoe').handlers = [_ToRunLog()]
    return MMLogger.get_instance('imoe')


def schema_of(target: Callable[..., Any]) -> inspect.Signature:
    """The signature without its annotations, which MMEngine never checks and its configs often break."""
    parameters = inspect.signature(target).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


@contextmanager
def building(name: str) -> Iterator[None]:
    """MMEngine's classes refuse a config with these errors, which become imoe's, with their place."""
    redirect_logger()
    try:
        yield
    except (AssertionError, KeyError, TypeError, ImportError) as error:
        if torch.get_default_device().type == 'meta':  # The builder then tries a real device.
            raise RuntimeError(str(error)) from error
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = error.args[0] if error.args else ''
        place = f'{frame.filename}, line {frame.lineno}'
        raise UserError(f'{name} raised {type(error).__name__} at {place}: {message}') from error


def factory(target: Callable[..., Any]) -> Callable[..., Any]:
    """A function that builds ``target``, and has its name and its schema."""

    def build(**arguments: Any) -> Any:
        with building(target.__name__):
            return target(**arguments)

    build.__name__ = target.__name__
    vars(build)['__signature__'] = schema_of(target)
    return build


def wrapper_class(target: Callable[..., Any], base: type, **attributes: Any) -> Any:
    """A subclass of ``base`` with the name and the schema of ``target``, which it builds as ``wrapped``."""

    def initialize(self: Any, **arguments: Any) -> None:
        self.wrapped = factory(target)(**arguments)

    this = inspect.Parameter('self', inspect.Parameter.POSITIONAL_ONLY)
    vars(initialize)['__signature__'] = inspect.Signature([this, *schema_of(target).parameters.values()])
    return type(target.__name__, (base,), {'__init__': initialize, **attributes})


def overrides(cls: type, base: type, method: str) -> bool:
    return getattr(cls, method) is not getattr(base, method)
