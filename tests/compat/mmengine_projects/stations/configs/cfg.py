from mmengine.config import read_base
from mmengine.hooks import CheckpointHook, LoggerHook
from mmengine.optim import CosineAnnealingLR, OptimWrapper
from mmengine.runner import EpochBasedTrainLoop
from torch.optim import Adam
from weather.parts import Forecaster

with read_base():
    from .base.data import *  # noqa: F403

train_dataloader.batch_size = 8  # noqa: F405
default_scope = 'weather'
model = dict(type=Forecaster, trunk=dict(type='Trunk', width=6, init_cfg=dict(type='Xavier', layer='Linear')))
optim_wrapper = dict(type=OptimWrapper, optimizer=dict(type=Adam, lr=0.05))
param_scheduler = dict(type=CosineAnnealingLR, T_max=5, convert_to_iter_based=True)
train_cfg = dict(type=EpochBasedTrainLoop, max_epochs=5, val_interval=2)
default_hooks = dict(
    logger=dict(type=LoggerHook, interval=1),
    checkpoint=dict(type=CheckpointHook, interval=1, save_best='rain/acc'),
)
custom_hooks = [dict(type='EMAHook', momentum=0.3), dict(type='SmoothingHook')]
randomness = dict(seed=5)
