# A linear probe of a frozen ViT-B/16 on ImageNet-1k. Add --load-from with the pre-trained weights.
_base_ = ['../_base_/models/vit_base.py', '../_base_/datasets/imagenet.py', '../_base_/default_runtime.py']

model = dict(type='ViTClassifier', num_classes=1000, pool='class', batch_norm=True)

train_data = dict(batch_size=512, global_batch_size=16384)

total_epochs = 90
bf16 = True
checkpoint_config = dict(best_metric='accuracy', best_mode='max')

optimizer = dict(type='LARS', lr=0.1, frozen=['encoder.*'])
auto_scale_lr = dict(base_batch_size=256)
lr_config = dict(policy='WarmupCosine', warmup_epochs=10)
