# One small Uni-Perceiver-MoE on four tasks. It generates its own images, and reads Python's library as text.
_base_ = ['../_base_/default_runtime.py']

model = dict(
    type='UniPerceiver',
    tokenizer='bytes',
    vocab_size=258,
    hidden_size=64,
    num_layers=2,
    num_heads=4,
    ffn_hidden_size=128,
    image_size=32,
    patch_size=8,
    max_frames=1,
    max_text_length=48,
    moe=dict(num_experts=4, top_k=2, noise='gaussian', layers='all'),
    tasks=dict(
        labels=dict(type='Classification'),
        captions=dict(type='Captioning', max_length=32),
        search=dict(type='Retrieval'),
        words=dict(type='MaskedLM'),
    ),
)

_train, _val = dict(type='Stripes', split='train'), dict(type='Stripes', split='val')
_pairs = dict(type='CaptionedClasses', templates=['a picture of {} stripes'])
train_data = dict(
    tasks=dict(
        labels=dict(dataset=_train, batch_size=32),
        captions=dict(dataset=dict(_pairs, dataset=_train), batch_size=16, weight=2),
        search=dict(dataset=dict(_pairs, dataset=_train), batch_size=16),
        words=dict(dataset=dict(type='Passages', files='stdlib:train', words=12), batch_size=16),
    ),
    global_micro_batches=2,
)
_scored = dict(dataset=dict(_pairs, dataset=_val), batch_size=128)
val_data = dict(
    tasks=dict(
        labels=dict(dataset=_val, batch_size=128, metrics=[dict(type='Accuracy')]),
        captions=dict(_scored, metrics=[dict(type='Bleu')]),
        search=dict(_scored, metrics=[dict(type='Recall', top_k=[1])]),
    )
)

by_iter = True
total_iters = 400
log_config = dict(period=100)
checkpoint_config = dict(iter_period=200)

optimizer = dict(type='AdamW', lr=2e-3, betas=(0.9, 0.95), weight_decay=0.01)
optimizer_config = dict(grad_clip=dict(max_norm=1.0))
lr_config = dict(policy='WarmupCosine', num_warmup_steps=30)
