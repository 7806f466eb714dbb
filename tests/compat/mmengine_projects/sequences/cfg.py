_base_ = ['runtime.py']
custom_imports = dict(imports='counting')
model = dict(type='Averager', width=8)

train_dataloader = dict(
    batch_size=4, sampler=dict(type='InfiniteSampler'), dataset=dict(type='Digits', size=27, seed=0)
)
val_dataloader = dict(
    batch_size=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(type='Digits', size=9, seed=1),
)
test_dataloader = val_dataloader
val_evaluator = test_evaluator = dict(type='AbsoluteError', prefix='error')
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')

max_iter = 24
optimizer = dict(type='AdamW', lr=0.02, weight_decay=0.3)
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=optimizer,
    accumulative_counts=2,
    clip_grad=dict(type='value', clip_value=0.2),
    paramwise_cfg=dict(norm_decay_mult=0, bias_lr_mult=2, custom_keys=dict(embedding=dict(lr_mult=0.1))),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=5),
    dict(type='PolyLR', power=0.9, eta_min=1e-4, by_epoch=False, begin=5, end=max_iter),
    dict(type='CosineAnnealingMomentum', eta_min=0.7, by_epoch=False, T_max=max_iter),
]
auto_scale_lr = dict(enable=True, base_batch_size=8)
train_cfg = dict(type='IterBasedTrainLoop', max_iters=max_iter, val_interval=4, val_begin=8)
default_hooks = dict(checkpoint=dict(save_best='error/mean', rule='less'))
