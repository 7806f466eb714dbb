custom_imports = dict(imports=['shades'], allow_failed_imports=False)
data_preprocessor = dict(type='ImgDataPreprocessor', mean=[120, 110, 100], std=[60, 50, 40], bgr_to_rgb=True)
model = dict(type='SmallConvNet', width=6, init_cfg=dict(type='Normal', layer='Linear', std=0.1))

load = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=(8, 8))]
train_dataloader = dict(
    dataset=dict(
        type='Shades',
        data_root='images',
        ann_file='train.json',
        pipeline=[*load, dict(type='RandomFlip', prob=0.5), dict(type='ToSample')],
    ),
    sampler=dict(type='DefaultSampler', shuffle=True),
    collate_fn=dict(type='default_collate'),
    batch_size=12,
)
val_dataloader = dict(
    dataset=dict(
        type='Shades', data_root='images', ann_file='val.json', pipeline=[*load, dict(type='ToSample')]
    ),
    sampler=dict(type='DefaultSampler', shuffle=False),
    collate_fn=dict(type='default_collate'),
    batch_size=4,
)
val_evaluator = dict(type='Likelihood')
val_cfg = dict()

optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=0.1, momentum=0.8, nesterov=True), clip_grad=dict(max_norm=0.5)
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.2, by_epoch=False, end=4),
    dict(type='StepLR', step_size=1, gamma=0.5, begin=1),
]
train_cfg = dict(by_epoch=True, max_epochs=3)
default_hooks = dict(
    logger=dict(type='LoggerHook', interval=1),
    checkpoint=dict(type='CheckpointHook', interval=1, save_best='auto', rule='greater'),
)
custom_hooks = [dict(type='DoubleLossHook', priority='HIGH')]
randomness = dict(seed=0)
