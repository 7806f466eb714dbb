# A linear probe of the encoder of fashion_mnist.py. Without --load-from, it probes random weights.
_base_ = ['../_base_/default_runtime.py']

model = dict(
    type='ViTClassifier',
    num_classes=10,
    image_size=28,
    patch_size=7,
    hidden_size=64,
    num_layers=3,
    num_heads=4,
    ffn_hidden_size=128,
    pool='class',
    batch_norm=True,
)

train_data = dict(dataset=dict(type='FashionMNIST', split='train'), batch_size=128)
val_data = dict(
    dataset=dict(type='FashionMNIST', split='test'), batch_size=500, metrics=[dict(type='Accuracy')]
)

by_iter = True
total_iters = 400

optimizer = dict(type='Adam', lr=0.05, frozen=['encoder.*'])
lr_config = dict(policy='WarmupCosine', num_warmup_steps=10)
