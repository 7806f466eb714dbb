# Uni-Perceiver-MoE Base, fine-tuned to caption COCO. Add --load-from with the pre-trained weights.
_base_ = [
    '../_base_/models/uni_perceiver_moe_base.py',
    '../_base_/datasets/coco_captions.py',
    '../_base_/schedules/uni_perceiver_finetuning.py',
    '../_base_/default_runtime.py',
]

_task = dict(
    type='Captioning',
    temperature='caption',
    max_length=30,
    max_steps=21,
    beam_size=2,
    label_smoothing=0.1,
    loss_weight=2.0,
)
model = dict(drop_path=0.2, tasks=dict(coco=_task))
train_data = dict(batch_size=32)
val_data = dict(batch_size=8, metrics=[dict(type='Bleu'), dict(type='Cider')])

total_iters = 10000
eval_iter_period = 500
checkpoint_config = dict(iter_period=2000)
optimizer = dict(lr=2e-5, betas=(0.9, 0.95), weight_decay=1e-4)
lr_config = dict(num_warmup_steps=500, min_lr=1e-6)
