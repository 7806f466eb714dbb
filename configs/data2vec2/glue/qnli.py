# The base encoder, fine-tuned on QNLI. Add --load-from with the pre-trained weights.
_base_ = ['../../_base_/data2vec2_glue.py']

model = dict(num_classes=2)

_columns = dict(text_key=['question', 'sentence'])
train_data = dict(dataset=dict(_columns, files='data/glue/QNLI/train.tsv'), batch_size=32)
val_data = dict(dataset=dict(_columns, files='data/glue/QNLI/dev.tsv'))

total_iters = 33112
eval_iter_period = 3312
lr_config = dict(num_warmup_steps=1986)
