# The base encoder, fine-tuned on SST-2. Add --load-from with the pre-trained weights.
_base_ = [
    '../../_base_/models/data2vec2_text_base.py',
    '../../_base_/datasets/glue.py',
    '../../_base_/schedules/glue.py',
    '../../_base_/default_runtime.py',
]

model = dict(type='Data2VecTextClassifier', num_classes=2)

_columns = dict(text_key='sentence')
train_data = dict(dataset=dict(_columns, files='data/glue/SST-2/train.tsv'), batch_size=32)
val_data = dict(dataset=dict(_columns, files='data/glue/SST-2/dev.tsv'))

total_iters = 20935
eval_iter_period = 2094
lr_config = dict(num_warmup_steps=1256)
checkpoint_config = dict(best_metric='accuracy', best_mode='max')
