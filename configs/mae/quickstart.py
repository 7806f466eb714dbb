# A small MAE that learns to reconstruct images of stripes, which it generates itself.
# Watch pictures/ in the work directory.
_base_ = ['../_base_/default_runtime.py']

model = dict(
    type='MAE',
    image_size=32,
    patch_size=8,
    hidden_size=64,
    num_layers=2,
    num_heads=4,
    ffn_hidden_size=128,
    decoder_hidden_size=64,
    decoder_num_layers=2,
    decoder_num_heads=4,
    decoder_ffn_hidden_size=128,
    mask_ratio=0.5,  # With more masked, a model this small takes far longer to start learning.
    norm_pix_loss=False,
)

train_data = dict(dataset=dict(type='Stripes', split='train', labelled=False), batch_size=32)
val_data = dict(dataset=dict(type='Stripes', split='val', labelled=False), batch_size=128)
custom_hooks = [dict(type='PictureHook', period=250)]

by_iter = True
total_iters = 1500
eval_iter_period = 250
checkpoint_config = dict(iter_period=500)

optimizer = dict(
    type='AdamW', lr=1.5e-3, betas=(0.9, 0.95), weight_decay=0.05, paramwise_cfg=dict(flat_decay_mult=0)
)
lr_config = dict(policy='WarmupCosine', num_warmup_steps=50)
