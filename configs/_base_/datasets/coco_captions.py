# COCO in Karpathy's split. dataset_coco.json lies beside the folders train2014 and val2014.
_pairs = dict(type='CaptionedImages', files='data/coco/dataset_coco.json')
_resize = dict(type='Resize', size=224)

train_data = dict(
    dataset=dict(
        _pairs,
        splits=['train', 'restval', 'val'],  # As in the original, which evaluates only on the test split.
        transforms=[_resize, dict(type='RandomCrop', size=224), dict(type='RandomFlip')],
    ),
    num_workers=8,
)
val_data = dict(
    dataset=dict(_pairs, splits=['test'], transforms=[_resize, dict(type='CenterCrop', size=224)]),
    num_workers=4,
)
