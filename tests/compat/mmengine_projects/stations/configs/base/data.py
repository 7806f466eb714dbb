from mmengine.dataset import DefaultSampler
from weather.parts import Brier, Readings, stack_days

collate = dict(type=stack_days, scale=0.5)
train_dataloader = dict(
    dataset=dict(type=Readings, days=27, seed=0),
    sampler=dict(type=DefaultSampler, shuffle=True),
    collate_fn=collate,
    batch_size=4,
    drop_last=True,
)
val_dataloader = dict(
    dataset=dict(type='Readings', days=11, seed=1),
    sampler=dict(type=DefaultSampler, shuffle=False),
    collate_fn=collate,
    batch_size=4,
)
val_evaluator = [dict(type='Accuracy'), dict(type=Brier)]
val_cfg = dict()
