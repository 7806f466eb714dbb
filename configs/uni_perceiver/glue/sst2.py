# Uni-Perceiver-MoE Base, fine-tuned to predict a masked word after each sentence of SST-2.
# Add --load-from with the pre-trained weights. The other GLUE tasks keep these settings, which are the
# original's for SST-2.
_base_ = [
    '../../_base_/models/uni_perceiver_moe_base.py',
    '../../_base_/schedules/uni_perceiver_finetuning.py',
    '../../_base_/default_runtime.py',
]

_task = dict(
    type='Cloze',
    template='{a} {end} It is {mask} .',
    words=['bad', 'wonderful'],
    temperature='text_mlm',
    max_length=256,
    label_smoothing=0.1,
)
model = dict(position_scale=1.0, tasks=dict(glue=_task))
find_unused_parameters = True  # The patch embedding gets no gradient from text.

_table = dict(type='LabelledSentences', text_key=0, label_key=1, header=True)
train_data = dict(dataset=dict(_table, files='data/glue/SST-2/train.tsv'), batch_size=32)
val_data = dict(
    dataset=dict(_table, files='data/glue/SST-2/dev.tsv'), batch_size=64, metrics=[dict(type='Accuracy')]
)

total_iters = 22000
eval_iter_period = 1000
checkpoint_config = dict(iter_period=2000, best_metric='accuracy', best_mode='max')
_tables = dict(decay_mult=0.5)  # Unlike in the other recipes, the embeddings have a weight decay of 0.05.
optimizer = dict(
    lr=1e-5,
    betas=(0.9, 0.98),
    eps=1e-8,
    weight_decay=0.1,
    paramwise_cfg=dict(custom_keys={'embedding.words': _tables, '_positions': _tables, '_type': _tables}),
)
optimizer_config = dict(grad_clip=dict(max_norm=0.5))
lr_config = dict(num_warmup_steps=1500, min_lr=1e-8)
fp16 = dict(growth_interval=500)
