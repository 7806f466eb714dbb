# A small MAE, pre-trained on Fashion-MNIST without its labels.
# On Debian: apt-get install dataset-fashion-mnist
_base_ = ['quickstart.py']

model = dict(image_size=28, patch_size=7, num_layers=3, decoder_num_layers=1, mask_ratio=0.75)

train_data = dict(dataset=dict(type='FashionMNIST'), batch_size=64)
val_data = dict(dataset=dict(type='FashionMNIST', split='test'), batch_size=500)
custom_hooks = [dict(type='PictureHook', period=1000)]

total_iters = 2000
eval_iter_period = 1000
log_config = dict(period=200)

optimizer = dict(lr=3e-3)
