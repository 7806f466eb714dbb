# The base encoder, fine-tuned on QQP. Add --load-from with the pre-trained weights.
_base_ = ['../../_base_/data2vec2_glue.py']

model = dict(num_classes=2)

_columns = dict(text_key=['question1', 'question2'], label_key='is_duplicate')
train_data = dict(dataset=dict(_columns, files='data/glue/QQP/train.tsv'), batch_size=32)
val_data = dict(
    dataset=dict(_columns, files='data/glue/QQP/dev.tsv'), metrics=[dict(type='Accuracy'), dict(type='F1')]
)

total_iters = 113272
eval_iter_period = 11328
lr_config = dict(num_warmup_steps=28318)
