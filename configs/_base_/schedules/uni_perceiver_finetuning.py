# What Uni-Perceiver's fine-tuning recipes share. Each adds its learning rate, weight decay and length.
by_iter = True
eval_iter_period = 2000

optimizer = dict(
    type='AdamW',
    eps=1e-6,
    # Weight decay applies only to matrices, and not to the embeddings or the gates.
    paramwise_cfg=dict(
        flat_decay_mult=0.0,
        custom_keys={
            'embedding.words': dict(decay_mult=0.0),
            '_positions': dict(decay_mult=0.0),
            'gate.': dict(decay_mult=0.0),
        },
    ),
)
optimizer_config = dict(grad_clip=dict(max_norm=0.1))
lr_config = dict(policy='WarmupCosine', num_warmup_steps=2000, advance_on_skip=True)
fp16 = dict(init_scale=8192, growth_interval=200)
