"""What ``Visualizer.get_current_instance()`` gives a hook."""

from typing import Any

from mmengine.logging import MessageHub
from mmengine.visualization import Visualizer

from imoe.compat.mmengine.adapters.hub import Hub
from imoe.compat.mmengine.adapters.views import Unavailable


class CurrentVisualizer:
    """Stands for ``runner.visualizer``. Hooks ask for it in their constructors, before there is a run."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_of_the_run(name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_of_the_run(name), name, value)


def offer_visualizer() -> None:
    Visualizer._instance_dict.pop('imoe', None)
    Visualizer._instance_dict['imoe'] = CurrentVisualizer()


def _of_the_run(name: str) -> Any:
    hub = MessageHub.get_current_instance()
    if not isinstance(hub, Hub):
        raise Unavailable(f"A hook uses the visualizer's {name} outside the run. Move that to before_run.")
    return hub.visualizer
