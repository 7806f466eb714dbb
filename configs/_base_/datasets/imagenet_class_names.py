# ImageNet-1k with the names of its classes.
# meta/train.txt and meta/val.txt have a path and a class number in each line.
# meta/class_names.txt has the 1000 names in that order, as words: they are what an image is compared with.
_images = dict(type='LabelledImages', class_names='data/imagenet/meta/class_names.txt')

train_data = dict(
    dataset=dict(
        _images,
        files='data/imagenet/meta/train.txt',
        root='data/imagenet/train',
        transforms=[
            dict(type='RandomResizedCrop', size=224),
            dict(type='RandomFlip'),
            dict(type='RandAugment'),
            dict(type='RandomErasing'),
        ],
    ),
    batch_size=128,
    num_workers=8,
)
val_data = dict(
    dataset=dict(
        _images,
        files='data/imagenet/meta/val.txt',
        root='data/imagenet/val',
        transforms=[dict(type='Resize', size=256), dict(type='CenterCrop', size=224)],
    ),
    batch_size=256,
    num_workers=4,
    metrics=[dict(type='Accuracy', top_k=(1, 5))],
)
