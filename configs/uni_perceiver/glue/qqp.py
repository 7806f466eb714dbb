# Uni-Perceiver-MoE Base, fine-tuned on QQP. Add --load-from with the pre-trained weights.
_base_ = ['sst2.py']

model = dict(tasks=dict(glue=dict(template='{a:bare} {end} {mask} , {b}', words=['no', 'yes'])))

_columns = dict(text_key=[3, 4], label_key=5)
train_data = dict(dataset=dict(_columns, files='data/glue/QQP/train.tsv'))
val_data = dict(
    dataset=dict(_columns, files='data/glue/QQP/dev.tsv'), metrics=[dict(type='Accuracy'), dict(type='F1')]
)
