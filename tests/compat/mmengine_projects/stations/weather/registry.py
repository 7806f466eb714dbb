import mmengine.registry as root

MODELS, DATASETS, METRICS, HOOKS = (
    root.Registry(parent.name, parent=parent, scope='weather', locations=['weather.parts'])
    for parent in (root.MODELS, root.DATASETS, root.METRICS, root.HOOKS)
)
