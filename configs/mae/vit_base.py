# MAE ViT-B/16, pre-trained on ImageNet-1k for 800 epochs (He et al., 2022).
_base_ = ['../_base_/models/vit_base.py', '../_base_/datasets/imagenet.py', '../_base_/default_runtime.py']

model = dict(
    type='MAE',
    decoder_hidden_size=512,
    decoder_num_layers=8,
    decoder_num_heads=16,
    decoder_ffn_hidden_size=2048,
    mask_ratio=0.75,
    norm_pix_loss=True,
)

train_data = dict(
    dataset=dict(
        labelled=False,
        transforms=[dict(type='RandomResizedCrop', size=224, scale=(0.2, 1.0)), dict(type='RandomFlip')],
    ),
    global_batch_size=4096,
)
val_data = None
custom_hooks = [dict(type='PictureHook', period=5000)]

total_epochs = 800
bf16 = True

optimizer = dict(
    type='AdamW', lr=1.5e-4, betas=(0.9, 0.95), weight_decay=0.05, paramwise_cfg=dict(flat_decay_mult=0)
)
auto_scale_lr = dict(base_batch_size=256)
lr_config = dict(policy='WarmupCosine', warmup_epochs=40)
