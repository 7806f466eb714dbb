# Continued training of released Mixtral weights, as in MLPerf Training's benchmark.
by_iter = True
total_iters = 250
eval_iter_period = 6  # About every 50 million tokens.
bf16 = True

optimizer = dict(type='AdamW', lr=2e-5, weight_decay=0.1)
optimizer_config = dict(grad_clip=dict(max_norm=1.0))
lr_config = dict(policy='WarmupHoldPolicy', warmup_ratio=0.25)
