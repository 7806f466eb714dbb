# A small data2vec 2.0 that learns features of Python source, byte by byte, in about a minute on a laptop.
_base_ = ['../_base_/default_runtime.py']

model = dict(
    type='Data2VecText',
    vocab_size=259,  # The bytes, then start, padding and end.
    pad_id=257,
    max_positions=64,
    hidden_size=64,
    num_layers=2,
    num_heads=4,
    dropout=0.0,
    num_masks=2,
    mask_ratio=0.4,
    decoder=dict(hidden_size=64, num_layers=2, kernel_size=7, input_dropout=0.0),
    ema=dict(anneal_iters=500),
    guards=dict(after_iters=100),
)

_dataset = dict(type='TextBlocks', seq_len=32)
train_data = dict(dataset=dict(_dataset, files='stdlib:train'), batch_size=16)
val_data = dict(dataset=dict(_dataset, files='stdlib:val'), batch_size=64)

by_iter = True
total_iters = 500
eval_iter_period = 250
checkpoint_config = dict(iter_period=250)
custom_hooks = [dict(type='InitialEvalHook')]

optimizer = dict(
    type='FairseqAdam',
    lr=4e-3,
    betas=(0.9, 0.98),
    eps=1e-6,
    weight_decay=0.01,
    # The teacher reads the student's embedding. The full learning rate would move the targets too fast.
    paramwise_cfg=dict(custom_keys={'embedding.': dict(lr_mult=0.02)}),
)
optimizer_config = dict(grad_clip=dict(max_norm=1.0))
lr_config = dict(policy='FairseqCosine', warmup_updates=50)
