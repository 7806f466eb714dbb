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
    num_masks=4,
    mask_ratio=0.4,
    decoder=dict(hidden_size=64, num_layers=2, kernel_size=7, input_dropout=0.0),
    ema=dict(decay=0.999, end_decay=0.9999, anneal_iters=1000),
    guards=dict(after_iters=100),
)

_dataset = dict(type='TextBlocks', seq_len=64)
train_data = dict(dataset=dict(_dataset, files='stdlib:train'), batch_size=16)
val_data = dict(dataset=dict(_dataset, files='stdlib:val'), batch_size=64)

by_iter = True
total_iters = 1000
eval_iter_period = 500
checkpoint_config = dict(iter_period=500)

optimizer = dict(type='FairseqAdam', lr=4e-3, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.01)
optimizer_config = dict(grad_clip=dict(max_norm=1.0))
lr_config = dict(policy='FairseqCosine', warmup_updates=50)
