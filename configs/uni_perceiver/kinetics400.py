# Uni-Perceiver-MoE Base, fine-tuned on Kinetics-400. Add --load-from with the pre-trained weights.
_base_ = [
    '../_base_/models/uni_perceiver_moe_base.py',
    '../_base_/datasets/kinetics400.py',
    '../_base_/schedules/uni_perceiver_finetuning.py',
    '../_base_/default_runtime.py',
]

model = dict(tasks=dict(kinetics=dict(type='Classification', temperature='video_cls')))
train_data = dict(global_batch_size=128)  # The original runs on 16 devices.

total_iters = 40000
checkpoint_config = dict(iter_period=2000)
optimizer = dict(lr=5e-6, betas=(0.9, 0.95), weight_decay=1e-4)
lr_config = dict(min_lr=1e-6)
