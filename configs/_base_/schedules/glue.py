# What the GLUE recipes share. Each adds its length, which is about 10 epochs, and its warm-up.
by_iter = True

optimizer = dict(type='FairseqAdam', lr=2e-5, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.1)
lr_config = dict(policy='WarmupLinearSchedule')
