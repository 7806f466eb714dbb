# The base encoder, fine-tuned on MNLI. Add --load-from with the pre-trained weights.
_base_ = [
    '../../_base_/models/data2vec2_text_base.py',
    '../../_base_/datasets/glue.py',
    '../../_base_/schedules/glue.py',
    '../../_base_/default_runtime.py',
]

model = dict(type='Data2VecTextClassifier', num_classes=3)

_columns = dict(text_key=['sentence1', 'sentence2'], label_key='gold_label')
train_data = dict(dataset=dict(_columns, files='data/glue/MNLI/train.tsv'), batch_size=32)
val_data = dict(dataset=dict(_columns, files='data/glue/MNLI/dev_matched.tsv'))

total_iters = 123873
eval_iter_period = 12388
lr_config = dict(num_warmup_steps=7432)
checkpoint_config = dict(best_metric='accuracy', best_mode='max')
