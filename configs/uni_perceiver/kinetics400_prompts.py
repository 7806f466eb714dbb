# Prompt tuning on 1% of Kinetics-400.
# Add --load-from with the pre-trained weights, and keep that file: the checkpoints hold only what is tuned.
_base_ = ['kinetics400.py']

model = dict(prompts=dict(token_bias=True, deep=10, fc=400), tasks=dict(kinetics=dict(label_smoothing=0.1)))
train_data = dict(dataset=dict(fraction=0.01), batch_size=4, global_batch_size=None)

total_iters = 2000
eval_iter_period = 500
checkpoint_config = dict(iter_period=500, tuned_only=True)
optimizer = dict(lr=5e-4, weight_decay=0.0, trainable=['prompt', 'norm'], frozen=['gate.'])
lr_config = dict(num_warmup_steps=200)
