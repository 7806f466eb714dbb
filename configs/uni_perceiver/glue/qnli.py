# Uni-Perceiver-MoE Base, fine-tuned on QNLI. Add --load-from with the pre-trained weights.
_base_ = ['sst2.py']

model = dict(tasks=dict(glue=dict(template='{a:bare} {end} it is {mask} , {b:rest}', words=['no', 'yes'])))

_columns = dict(text_key=[1, 2], label_key=3, class_names=['not_entailment', 'entailment'])
train_data = dict(dataset=dict(_columns, files='data/glue/QNLI/train.tsv'))
val_data = dict(dataset=dict(_columns, files='data/glue/QNLI/dev.tsv'))
