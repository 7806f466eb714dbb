# ViT-B/16, fine-tuned on ImageNet-1k with MAE's recipe. Add --load-from with the pre-trained weights.
_base_ = ['../_base_/models/vit_base.py', '../_base_/datasets/imagenet.py', '../_base_/default_runtime.py']

model = dict(type='ViTClassifier', num_classes=1000, pool='mean', drop_path=0.1, label_smoothing=0.1)

train_data = dict(
    dataset=dict(
        transforms=[
            dict(type='RandomResizedCrop', size=224),
            dict(type='RandomFlip'),
            dict(type='RandAugment'),
            dict(type='RandomErasing', prob=0.25),
        ],
        mixup=dict(alpha=0.8, cutmix_alpha=1.0),
    ),
    batch_size=32,
    global_batch_size=1024,
)

total_epochs = 100
bf16 = True
checkpoint_config = dict(best_metric='accuracy', best_mode='max')

optimizer = dict(
    type='AdamW',
    lr=5e-4,
    weight_decay=0.05,
    paramwise_cfg=dict(
        layer_decay=0.65,
        flat_decay_mult=0,
        custom_keys=dict(class_token=dict(decay_mult=0), positions=dict(decay_mult=0)),
    ),
)
auto_scale_lr = dict(base_batch_size=256)
lr_config = dict(policy='WarmupCosine', warmup_epochs=5, min_lr=1e-6)
