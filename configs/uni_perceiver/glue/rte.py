# Uni-Perceiver-MoE Base, fine-tuned on RTE. Add --load-from with the pre-trained weights.
_base_ = ['sst2.py']

model = dict(tasks=dict(glue=dict(template='{a:bare} ? {end} it is {mask} , {b}', words=['no', 'yes'])))

_columns = dict(text_key=[1, 2], label_key=3, class_names=['not_entailment', 'entailment'])
train_data = dict(dataset=dict(_columns, files='data/glue/RTE/train.tsv'))
val_data = dict(dataset=dict(_columns, files='data/glue/RTE/dev.tsv'))
