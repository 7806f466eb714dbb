"""The original's dataset classes: where their files lie, and how their samples are made."""

import posixpath
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from imoe.compat.tree import without_defaults
from imoe.compat.uni_perceiver.scope import Scope

Split = Literal['TRAIN', 'VAL', 'TEST']
Section = dict[str, Any]


class Glue(NamedTuple):
    """A GLUE task: its cloze, its columns, and its metric besides accuracy."""

    template: str
    words: Sequence[str]
    text_key: int | Sequence[int]
    label_key: int
    class_names: Sequence[str] | None = None
    metric: str | None = None


_YES, _ENTAILS = ['no', 'yes'], ['not_entailment', 'entailment']
_GLUE = {
    'CoLA': Glue('{a} This is {mask} .', ['incorrect', 'correct'], 3, 1, metric='Matthews'),
    'SST-2': Glue('{a} {end} It is {mask} .', ['bad', 'wonderful'], 0, 1),
    'MRPC': Glue('{a:bare} . {mask} , {b}', _YES, [3, 4], 0, metric='F1'),
    'QQP': Glue('{a:bare} {end} {mask} , {b}', _YES, [3, 4], 5, metric='F1'),
    'QNLI': Glue('{a:bare} {end} it is {mask} , {b:rest}', _YES, [1, 2], 3, _ENTAILS),
    'RTE': Glue('{a:bare} ? {end} it is {mask} , {b}', _YES, [1, 2], 3, _ENTAILS),
    'MNLI_Match': Glue(
        '{a} {mask} , {b}', ['no', 'maybe', 'yes'], [8, 9], 11, ['contradiction', 'neutral', 'entailment']
    ),
}
_PAIRS = ('MSCOCO', 'FLICKR', 'YFCC', 'CC12M', 'CC3M', 'SBU', 'VG')


def glue(task: Scope) -> Glue:
    return _GLUE[_name(task, tuple(_GLUE))]


def dataset(task: Scope, split: Split) -> Section:
    """The ``dataset`` of a split, but for its class names."""
    key = f'DATASETS.{split}'
    kind = task['DATASETS.TASK_TYPE']
    fitting = {name: build for name, (build, kinds) in _CLASSES.items() if kind in kinds}
    if task[key] not in fitting:
        task.refuse(key, f'a task of type {kind} reads {" or ".join(fitting)}')
    if not kind.startswith('text_'):
        task.differ('Evaluation counts each sample once, and does not replace an unreadable file.')
    section = fitting[task[key]](task, split)
    return without_defaults(section, extension='', frames=8, stride=32, append_eos=False)


def mixing(task: Scope) -> Section | None:
    """The dataset's ``mixup``."""
    alpha, cutmix = task['DATALOADER.MIXUP'], task['DATALOADER.CUTMIX']
    if not (alpha or cutmix):
        return None
    settings = dict(
        alpha=alpha,
        cutmix_alpha=cutmix,
        prob=task['DATALOADER.MIXUP_PROB'],
        switch_prob=task['DATALOADER.MIXUP_SWITCH_PROB'] if alpha and cutmix else None,
        mode={'elem': 'sample', 'pair': 'pair'}.get(task['DATALOADER.MIXUP_MODE']),
    )
    return without_defaults(settings, alpha=0, cutmix_alpha=0, prob=1, switch_prob=0.5)


def _imagenet(task: Scope, split: Split) -> Section:
    if task[f'DATASETS.{split}'] == 'ImageNet22KDataset':
        _training_only(task, split)
        task.differ("A class's first name is always used; the original draws one of them for each batch.")
        source: Section = dict(files=_annotations(task, 'imagenet_22k_filelist_short.txt'), root=_root(task))
    else:
        part = 'train' if split == 'TRAIN' else 'val'
        root = posixpath.join(_root(task), part)
        source = dict(files=_annotations(task, f'{part}.txt'), root=root, fraction=_fraction(task, split))
    transforms = _imagenet_transforms(task.keys['MODEL.IMG_INPUT_SIZE'], split)
    return dict(type='LabelledImages', **source, transforms=transforms)


def _labelled_videos(task: Scope, split: Split) -> Section:
    views = None
    if split != 'TRAIN':
        clips = task['DATALOADER.MULTI_VEIW_NUM']
        order = 'v2' if clips == 1 else task.given_or('DATALOADER.MULTI_VEIW', 'v2')
        if order == 'v0':
            task.refuse('DATALOADER.MULTI_VEIW', "it joins the clips of MULTI_VEIW_NUM. Choose 'v1' or 'v2'")
        interleave = order == 'v2'
        views = dict(starts=task['INFERENCE.NUM_VIEWS'], crops=3, clips=clips, interleave=interleave)
    return dict(
        type='LabelledVideos',
        files=_annotations(task, task['DATALOADER.ANNO_FILE']),
        subset='training' if split == 'TRAIN' else 'validation',
        extension=task['DATALOADER.FILE_EXTENSION'],
        views=views and without_defaults(views, starts=1, clips=1, interleave=True),
        **_clips(task, split),
    )


def _captioned_videos(task: Scope, split: Split) -> Section:
    msvd = task[f'DATASETS.{split}'] == 'MSVDDataset'
    if msvd:
        files = _split_files(task, split, 'caption_msvd_{}_cocostyle.json', 'train', 'val', 'test')
    else:
        part = 'trainval' if split == 'TRAIN' else 'test'
        files = _annotations(task, f'caption_msrvtt_1k_{part}_cocostyle.json')
    task.differ('Captioned videos lie in FEATS_FOLDER itself; the original looks one folder too deep.')
    clips = _clips(task, split)
    if split != 'TRAIN':
        clips['transforms'].append(dict(type='CenterCrop', size=task.keys['MODEL.IMG_INPUT_SIZE']))
    else:
        clips['per_caption'] = True
    return dict(type='CaptionedVideos', files=files, extension='.avi' if msvd else '.mp4', **clips)


def _captioned_images(task: Scope, split: Split) -> Section:
    name = _name(task, _PAIRS)
    if name == 'MSCOCO':
        files = _split_files(task, split, 'captions_{}.json', 'train113k', 'val5k', 'test5k')
        form: Section = dict(fraction=_fraction(task, split))
    elif name == 'FLICKR':
        files = _split_files(task, split, 'all_data_final_{}_2014.jsonline', 'train', 'val_set0', 'test_set0')
        form = dict(file_key='img_path', caption_key='sentences', fraction=_fraction(task, split))
    else:
        _training_only(task, split)
        files, form = _annotations(task, task['DATALOADER.ANNO_FILENAME']), _web_caption_format(task, name)
    size = task.keys['MODEL.IMG_INPUT_SIZE']
    if task['DATALOADER.TRANSFORM'] == 'clip_transforms':
        crop = dict(type='RandomCrop' if split == 'TRAIN' else 'CenterCrop', size=size)
        transforms = [dict(type='Resize', size=size), crop]
        if split == 'TRAIN':
            transforms.append(dict(type='RandomFlip'))
    elif size == 224:
        transforms = _imagenet_transforms(size, split)
    else:
        task.refuse('DATALOADER.TRANSFORM', f"only 'clip_transforms' gives the model's {size} pixels")
    return dict(type='CaptionedImages', files=files, root=_root(task), **form, transforms=transforms)


def _web_caption_format(task: Scope, name: str) -> Section:
    if name in ('SBU', 'VG'):
        return dict(clean=True)
    task.differ('An image path such as a.zip@/b.jpg is taken as written, where the original reads a/b.jpg.')
    if name == 'YFCC' and task['DATALOADER.RANDOM_CAPTION']:
        return dict(file_key='image', caption_key=['title', 'description'], default_caption='image')
    return dict(file_key='image', join_words=True, clean=True)


def _corpus(task: Scope, split: Split) -> Section:
    _training_only(task, split)
    task.differ('The whole corpus is read; outside Slurm the original reads only 1000 lines of v1.')
    return dict(
        type='Passages',
        files=_annotations(task, 'bookswiki.doc' if task['DATASETS.VERSION'] == 'v1' else 'bookswiki_v2.txt'),
        words=task['MODEL.MAX_SEQ_LEN'],
        append_eos=task['DATALOADER.APPEND_EOS'],
    )


def _sentences(task: Scope, split: Split) -> Section:
    columns, name = glue(task), task['DATASETS.DATASET_NAME']
    matched = name == 'MNLI_Match' and split != 'TRAIN'
    part = 'train' if split == 'TRAIN' else 'dev_matched' if matched else 'dev'
    task.differ('A sentence that is too long keeps its mask, and a split of under 200 rows is not repeated.')
    return dict(
        type='LabelledSentences',
        files=_annotations(task, f'{name.removesuffix("_Match")}/processed/{part}.tsv'),
        header=False,
        text_key=columns.text_key,
        label_key=15 if matched else columns.label_key,
        class_names=columns.class_names,
        fraction=_fraction(task, split),
    )


_CLASSES: dict[str, tuple[Callable[[Scope, Split], Section], tuple[str, ...]]] = {
    'ImageNetDataset': (_imagenet, ('image_classification',)),
    'ImageNet22KDataset': (_imagenet, ('image_classification',)),
    'VideoDataSet': (_labelled_videos, ('video_classification',)),
    'ImageTextPairDataset': (_captioned_images, ('image_caption', 'image_retrieval')),
    'MSVDDataset': (_captioned_videos, ('video_caption', 'video_retrieval')),
    'MSRVTTDataset': (_captioned_videos, ('video_caption', 'video_retrieval')),
    'GeneralCorpusDataset': (_corpus, ('text_mlm',)),
    'GLUEDataset': (_sentences, ('text_classification',)),
}


def _imagenet_transforms(size: int, split: Split) -> list[Section]:
    if split != 'TRAIN':
        return [dict(type='Resize', size=256 * size // 224), dict(type='CenterCrop', size=size)]
    after = [dict(type=name) for name in ('RandomFlip', 'RandAugment', 'RandomErasing')]
    return [dict(type='RandomResizedCrop', size=size), *after]


def _clips(task: Scope, split: Split) -> Section:
    size, most = task.keys['MODEL.IMG_INPUT_SIZE'], task.keys['MODEL.VIDEO_EMBED.MAX_FRAMES']
    frames = task['DATALOADER.FRAMES_PER_CLIP']
    if frames > most:
        task.refuse('DATALOADER.FRAMES_PER_CLIP', f'MODEL.VIDEO_EMBED.MAX_FRAMES is only {most}')
    resampling = dict(interpolation='bilinear', antialias=False, rounded=False)
    transforms = [dict(type='Resize', size=size, **resampling)]
    if split == 'TRAIN':
        resize = dict(type='RandomResize', sizes=[256 * size // 224, 320 * size // 224], **resampling)
        transforms = [resize, dict(type='RandomFlip'), dict(type='RandomCrop', size=size)]
    stride, fraction = task['DATALOADER.STRIDE'], _fraction(task, split)
    return dict(root=_root(task), frames=frames, stride=stride, fraction=fraction, transforms=transforms)


def _name(task: Scope, known: Sequence[str]) -> str:
    if task['DATASETS.DATASET_NAME'] not in known:
        task.refuse('DATASETS.DATASET_NAME', f'this class of dataset reads {", ".join(known)}')
    return task['DATASETS.DATASET_NAME']


def _training_only(task: Scope, split: Split) -> None:
    if split != 'TRAIN':
        task.refuse(f'DATASETS.{split}', 'this dataset has only a training split')


def _fraction(task: Scope, split: Split) -> float | None:
    share = task['DATALOADER.DATA_PERCENTAGE'] if split == 'TRAIN' else 1
    return share if share < 1 else None


def _root(task: Scope) -> str:
    remote = task['DATALOADER.USE_CEPH'] and task['DATALOADER.S3_PATH']
    return task.locate(remote or task['DATALOADER.FEATS_FOLDER'])


def _annotations(task: Scope, name: str) -> str:
    remote = task['DATALOADER.USE_CEPH'] and task['DATALOADER.S3_ANNO_FOLDER']
    return posixpath.join(task.locate(remote or task['DATALOADER.ANNO_FOLDER']), name)


def _split_files(task: Scope, split: Split, form: str, train: str, val: str, test: str) -> str | list[str]:
    if split == 'TRAIN':
        return [_annotations(task, form.format(part)) for part in (train, val)]
    if split == 'VAL' and task['DATASETS.TRAIN']:
        task.warn(f'{task.key("DATASETS.VAL")} evaluates on a split that is also trained on.')
    return _annotations(task, form.format(val if split == 'VAL' else test))
