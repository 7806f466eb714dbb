# train and val each have a sub-folder per class.
train_data = dict(
    dataset=dict(
        type='LabelledImages',
        files='data/imagenet/train',
        transforms=[dict(type='RandomResizedCrop', size=224), dict(type='RandomFlip')],
    ),
    batch_size=64,
    num_workers=8,
    drop_last=True,
)
val_data = dict(
    dataset=dict(
        type='LabelledImages',
        files='data/imagenet/val',
        transforms=[dict(type='Resize', size=256), dict(type='CenterCrop', size=224)],
    ),
    batch_size=256,
    num_workers=4,
    metrics=[dict(type='Accuracy', top_k=(1, 5))],
)
