"""The run's ``MessageHub``, whose scalars reach imoe's logs and whose contents survive a resume."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mmengine.logging import HistoryBuffer, MessageHub

from imoe.checkpoint import check_state
from imoe.errors import ConfigError


class Hub(MessageHub):
    """Keeps the scalars that hooks and models give it for the logs, which show the latest of each.

    Attributes:
        mode: ``'train'`` or ``'val'``: the record for a name that does not say.
        latest: Those values, by mode and name.
        visualizer: The run's, for hooks that ask for the current one.
    """

    visualizer: Any

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.mode = 'train'
        self.latest: dict[str, dict[str, float]] = {'train': {}, 'val': {}}

    @contextmanager
    def as_current(self) -> Iterator[None]:
        instances = MessageHub._instance_dict
        instances.pop(self.instance_name, None)
        instances[self.instance_name] = self
        try:
            yield
        finally:
            instances.pop(self.instance_name, None)

    def update_scalar(self, key: str, value: Any, count: int = 1, resumed: bool = True) -> None:
        super().update_scalar(key, value, count, resumed)
        self.log(key, float(self.get_scalar(key).current()))

    def log(self, key: str, value: float) -> None:
        mode, _, name = key.partition('/')
        if not (name and mode in self.latest):
            mode, name = self.mode, key
        self.latest[mode][name] = value

    def publish(self, mode: str, values: Mapping[str, Any]) -> None:
        """Let hooks read values that imoe logs anyway."""
        for name, value in values.items():
            if isinstance(value, int | float):
                super().update_scalar(f'{mode}/{name}', value)

    def saved(self) -> dict[str, Any]:
        state = self.state_dict()
        return {
            'scalars': {name: history.data for name, history in state['log_scalars'].items()},
            'info': {name: value for name, value in state['runtime_info'].items() if _is_storable(value)},
            'latest': self.latest,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, (values, counts) in state['scalars'].items():
            self.log_scalars[name] = HistoryBuffer(values, counts)
            self._set_resumed_keys(name, True)
        self.update_info_dict(state['info'])
        self.latest = state['latest']


def _is_storable(value: Any) -> bool:
    try:
        check_state(value, '')
    except ConfigError:
        return False
    return True
