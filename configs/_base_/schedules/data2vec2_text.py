# The optimizer and LR schedule of data2vec 2.0's pre-training on text.
by_iter = True
total_iters = 600_000

# As in the original, all parameters get weight decay. paramwise_cfg=dict(flat_decay_mult=0) exempts vectors.
optimizer = dict(type='FairseqAdam', lr=1e-4, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.01)
optimizer_config = dict(grad_clip=dict(max_norm=1.0))
lr_config = dict(policy='FairseqCosine', warmup_updates=4000)
fp16 = dict(init_scale=128, growth_interval=512, min_scale=1e-6)
