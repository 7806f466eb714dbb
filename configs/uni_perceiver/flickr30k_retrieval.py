# Uni-Perceiver-MoE Base, fine-tuned to match Flickr30k's images and captions.
# Add --load-from with the pre-trained weights. Karpathy's file for it has the form of COCO's.
_base_ = [
    '../_base_/models/uni_perceiver_moe_base.py',
    '../_base_/datasets/coco_captions.py',
    '../_base_/schedules/uni_perceiver_finetuning.py',
    '../_base_/default_runtime.py',
]

_task = dict(type='Retrieval', temperature='retrieve', max_length=30, label_smoothing=0.1, gather=True)
model = dict(tasks=dict(flickr=_task))

_files = dict(files='data/flickr30k/dataset_flickr30k.json', root='data/flickr30k/images')
train_data = dict(dataset=dict(_files, splits=['train', 'val']), batch_size=256)
val_data = dict(dataset=_files, batch_size=128, metrics=[dict(type='Recall')])

total_iters = 5000
eval_iter_period = 500
checkpoint_config = dict(iter_period=1000)
optimizer = dict(lr=5e-6, betas=(0.9, 0.95), weight_decay=1e-4)
lr_config = dict(num_warmup_steps=200, min_lr=1e-6)
