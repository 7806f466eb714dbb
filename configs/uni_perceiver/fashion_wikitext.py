# Three tasks in every update: classification and captioning of Fashion-MNIST, and masked LM on WikiText-2.
# benchmarks/task_interference.py compares it with a dense model, and writes one sentence per line.
_base_ = ['fashion_mnist.py']

model = dict(
    moe=dict(layers='all'),
    tasks=dict(captions=dict(type='Captioning', max_length=28), words=dict(type='MaskedLM', max_length=48)),
)

_train, _test = dict(type='FashionMNIST', split='train'), dict(type='FashionMNIST', split='test')
_pairs, _text = dict(type='CaptionedClasses'), dict(type='Passages', words=8)
train_data = dict(
    _delete_=True,
    tasks=dict(
        images=dict(dataset=_train, batch_size=64),
        captions=dict(dataset=dict(_pairs, dataset=_train), batch_size=16),
        words=dict(dataset=dict(_text, files='data/wikitext-2/train.txt'), batch_size=24),
    ),
    sampling='round_robin',
    global_micro_batches=3,
)
val_data = dict(
    _delete_=True,
    tasks=dict(
        images=dict(dataset=_test, batch_size=500, metrics=[dict(type='Accuracy')]),
        captions=dict(dataset=dict(_pairs, dataset=_test), batch_size=250, metrics=[dict(type='Cider')]),
        words=dict(dataset=dict(_text, files='data/wikitext-2/test.txt'), batch_size=250),
    ),
)

total_iters = 1500
