# The base encoder, fine-tuned on MNLI. Add --load-from with the pre-trained weights.
_base_ = ['../../_base_/data2vec2_glue.py']

model = dict(num_classes=3)

_columns = dict(text_key=['sentence1', 'sentence2'], label_key='gold_label')
train_data = dict(dataset=dict(_columns, files='data/glue/MNLI/train.tsv'), batch_size=32)
val_data = dict(dataset=dict(_columns, files='data/glue/MNLI/dev_matched.tsv'))

total_iters = 123873
eval_iter_period = 12388
lr_config = dict(num_warmup_steps=7432)
