# Uni-Perceiver-MoE Base on 16 tasks: the second stage of the original's pre-training, at 224 pixels.
# Add --load-from with the weights of the first, or raise the learning rate and length to start anew.
_base_ = [
    '../_base_/models/uni_perceiver_moe_base.py',
    '../_base_/schedules/uni_perceiver_finetuning.py',
    '../_base_/default_runtime.py',
]

_flip, _crop = dict(type='RandomFlip'), dict(type='RandomCrop', size=224)
_images = dict(
    type='LabelledImages',
    files='data/imagenet22k/train.txt',
    class_names='data/imagenet22k/class_names.txt',
    transforms=[
        dict(type='RandomResizedCrop', size=224),
        _flip,
        dict(type='RandAugment'),
        dict(type='RandomErasing'),
    ],
)
_videos = dict(
    type='LabelledVideos',
    subset='training',
    stride=32,
    transforms=[
        dict(type='RandomResize', sizes=(256, 320), interpolation='bilinear', antialias=False),
        _flip,
        _crop,
    ],
)
_kinetics = dict(_videos, files='data/kinetics700/annotation.json', frames=8)
_moments = dict(_videos, files='data/moments/annotation.json', frames=3)
_books = dict(type='Passages', files='data/bookswiki.txt', words=128, append_eos=True)

_classify = dict(type='Classification', label_smoothing=0.1)
_watch = dict(_classify, temperature='video_cls', loss_weight=0.1)
_tasks = dict(
    imagenet=dict(_classify, temperature='img_cls'),
    kinetics=_watch,
    moments=_watch,
    books=dict(type='MaskedLM', temperature='text_mlm', max_length=128, loss_weight=0.5),
)
_data = dict(
    imagenet=dict(dataset=_images, batch_size=440, weight=2.486),
    kinetics=dict(dataset=_kinetics, batch_size=12, weight=1.0),
    moments=dict(dataset=_moments, batch_size=68, weight=0.2),
    books=dict(dataset=_books, batch_size=512, weight=2.75),
)

# Each image-text dataset serves both captioning and retrieval, with its sampling weight and caption length.
_web = dict(file_key='image', join_words=True, clean=True)
_sources = dict(
    yfcc=(0.584, 50, dict(_web, files='data/yfcc/train.jsonl')),
    cc12m=(0.5057, 50, dict(files='data/cc12m/*.tar', clean=True)),
    cc3m=(0.26295, 50, dict(_web, files='data/cc3m/train.jsonl')),
    genome=(0.1766, 30, dict(files='data/visual_genome/captions.json', clean=True)),
    coco=(0.1144, 50, dict(files='data/coco/dataset_coco.json', splits=['train', 'restval', 'val'])),
    sbu=(0.1383, 50, dict(files='data/sbu/captions.json', clean=True)),
)
for _name, (_weight, _length, _files) in _sources.items():
    _pairs = dict(_files, type='CaptionedImages', transforms=[dict(type='Resize', size=224), _crop, _flip])
    _tasks[f'{_name}_captions'] = dict(type='Captioning', temperature='caption', max_length=_length)
    _data[f'{_name}_captions'] = dict(dataset=_pairs, batch_size=200, weight=_weight)
    _tasks[f'{_name}_retrieval'] = dict(
        type='Retrieval', temperature='retrieve', max_length=_length, label_smoothing=0.1, loss_weight=0.5
    )
    _data[f'{_name}_retrieval'] = dict(dataset=_pairs, batch_size=320, weight=_weight)

model = dict(tasks=_tasks)
train_data = dict(tasks=_data, global_micro_batches=56, num_workers=16)  # The original runs on 56 devices.

total_iters = 50000
eval_iter_period = None
checkpoint_config = dict(iter_period=5000)
optimizer = dict(lr=2e-5, betas=(0.9, 0.95), weight_decay=0.05)
lr_config = dict(num_warmup_steps=5000, min_lr=1e-6)
