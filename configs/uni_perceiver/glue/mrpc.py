# Uni-Perceiver-MoE Base, fine-tuned on MRPC. Add --load-from with the pre-trained weights.
_base_ = ['sst2.py']

model = dict(tasks=dict(glue=dict(template='{a:bare} . {mask} , {b}', words=['no', 'yes'])))

_columns = dict(text_key=[3, 4], label_key=0)
train_data = dict(dataset=dict(_columns, files='data/glue/MRPC/train.tsv'))
val_data = dict(
    dataset=dict(_columns, files='data/glue/MRPC/dev.tsv'), metrics=[dict(type='Accuracy'), dict(type='F1')]
)
