# The base encoder, fine-tuned on MRPC. Add --load-from with the pre-trained weights.
_base_ = ['../../_base_/data2vec2_glue.py']

model = dict(num_classes=2)

_columns = dict(text_key=['#1 String', '#2 String'], label_key='Quality')
train_data = dict(dataset=dict(_columns, files='data/glue/MRPC/train.tsv'), batch_size=16)
val_data = dict(
    dataset=dict(_columns, files='data/glue/MRPC/dev.tsv'), metrics=[dict(type='Accuracy'), dict(type='F1')]
)

total_iters = 2296
eval_iter_period = 230
lr_config = dict(num_warmup_steps=137)
