# DINOv2 with experts in its last four MLPs, fine-tuned on your images. Set model.num_classes and the files.
_base_ = '../_base_/default_runtime.py'

model = dict(type='PretrainedClassifier', path='facebook/dinov2-small', num_classes=10)
upcycle = dict(targets=['layer.[89].mlp', 'layer.1[01].mlp'], num_experts=4, top_k=2)

# train and val each have a sub-folder per class.
train_data = dict(
    dataset=dict(
        type='LabelledImages',
        files='data/images/train',
        transforms=[dict(type='RandomResizedCrop', size=224, scale=(0.5, 1.0)), dict(type='RandomFlip')],
    ),
    batch_size=16,
)
val_data = dict(
    dataset=dict(
        type='LabelledImages',
        files='data/images/val',
        transforms=[dict(type='Resize', size=256), dict(type='CenterCrop', size=224)],
    ),
    batch_size=32,
    metrics=[dict(type='Accuracy')],
)

total_epochs = 3
log_config = dict(period=10)

optimizer = dict(
    type='AdamW',
    lr=1e-5,
    weight_decay=0.05,
    paramwise_cfg=dict(
        flat_decay_mult=0, custom_keys=dict(classifier=dict(lr_mult=100), router=dict(lr_mult=10))
    ),
)
optimizer_config = dict(grad_clip=dict(max_norm=1.0))
lr_config = dict(policy='CosineAnnealing', warmup_ratio=0.1)
