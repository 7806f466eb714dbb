# A small Uni-Perceiver-MoE that learns to classify moving shapes, from .mp4 files that it writes itself.
_base_ = ['../_base_/default_runtime.py']

model = dict(
    type='UniPerceiver',
    tokenizer='bytes',
    vocab_size=258,  # The bytes, the end of a text and the leading token.
    hidden_size=64,
    num_layers=2,
    num_heads=4,
    ffn_hidden_size=128,
    image_size=32,
    patch_size=16,
    max_frames=8,
    max_text_length=64,
    moe=dict(num_experts=4, top_k=2, noise='gaussian'),
    tasks=dict(videos=dict(type='Classification')),
)

train_data = dict(dataset=dict(type='MovingShapes', split='train'), batch_size=16)
val_data = dict(
    dataset=dict(type='MovingShapes', split='val'),
    batch_size=32,
    metrics=[dict(type='Accuracy', per_class=True)],
)

by_iter = True
total_iters = 300
eval_iter_period = 100
checkpoint_config = dict(iter_period=100)

optimizer = dict(
    type='AdamW',
    lr=1e-3,
    betas=(0.9, 0.95),
    weight_decay=0.01,
    # Only this embedding encodes the order of the frames, and it starts far smaller than the patches.
    paramwise_cfg=dict(custom_keys=dict(temporal_positions=dict(lr_mult=50))),
)
optimizer_config = dict(grad_clip=dict(max_norm=1.0))
lr_config = dict(policy='WarmupCosine', num_warmup_steps=30)
