# Uni-Perceiver-MoE Base, fine-tuned on ImageNet-1k. Add --load-from with the pre-trained weights.
_base_ = [
    '../_base_/models/uni_perceiver_moe_base.py',
    '../_base_/datasets/imagenet_class_names.py',
    '../_base_/schedules/uni_perceiver_finetuning.py',
    '../_base_/default_runtime.py',
]

model = dict(tasks=dict(imagenet=dict(type='Classification', temperature='img_cls', label_smoothing=0.1)))

total_iters = 20000
checkpoint_config = dict(iter_period=2000)
optimizer = dict(lr=2e-5, betas=(0.9, 0.999), weight_decay=1e-8)
lr_config = dict(min_lr=1e-8)
