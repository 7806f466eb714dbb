# The folder holds annotation.json, category_mapping.txt, and the videos as {training,validation}/LABEL/NAME.
_videos = dict(type='LabelledVideos', files='data/kinetics400/annotation.json', frames=8, stride=32)
_resampling = dict(interpolation='bilinear', antialias=False)

train_data = dict(
    dataset=dict(
        _videos,
        subset='training',
        transforms=[
            dict(type='RandomResize', sizes=(256, 320), **_resampling),
            dict(type='RandomFlip'),
            dict(type='RandomCrop', size=224),
        ],
    ),
    batch_size=8,
    num_workers=8,
)
val_data = dict(
    dataset=dict(
        _videos,
        subset='validation',
        transforms=[dict(type='Resize', size=224, rounded=False, **_resampling)],
        views=dict(clips=4, crops=3),
    ),
    batch_size=4,
    num_workers=4,
    metrics=[dict(type='Accuracy', top_k=(1, 5))],
)
