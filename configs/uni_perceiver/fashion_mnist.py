# A small Uni-Perceiver-MoE that compares Fashion-MNIST's images with the names of the ten classes.
# On Debian: apt-get install dataset-fashion-mnist
_base_ = ['../_base_/default_runtime.py']

model = dict(
    type='UniPerceiver',
    tokenizer='bytes',
    vocab_size=258,
    hidden_size=64,
    num_layers=2,
    num_heads=4,
    ffn_hidden_size=128,
    image_size=28,
    patch_size=14,
    max_frames=1,
    max_text_length=64,
    moe=dict(num_experts=4, top_k=2, noise='gaussian'),
    tasks=dict(images=dict(type='Classification')),
)

train_data = dict(dataset=dict(type='FashionMNIST', split='train'), batch_size=128)
val_data = dict(
    dataset=dict(type='FashionMNIST', split='test'), batch_size=500, metrics=[dict(type='Accuracy')]
)

by_iter = True
total_iters = 1200
log_config = dict(period=200)

optimizer = dict(type='AdamW', lr=2e-3, betas=(0.9, 0.95), weight_decay=0.05)
optimizer_config = dict(grad_clip=dict(max_norm=1.0))
lr_config = dict(policy='WarmupCosine', num_warmup_steps=60)
