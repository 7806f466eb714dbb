# Uni-Perceiver-MoE Base, fine-tuned on MNLI. Add --load-from with the pre-trained weights.
_base_ = ['sst2.py']

model = dict(tasks=dict(glue=dict(template='{a} {mask} , {b}', words=['no', 'maybe', 'yes'])))

_columns = dict(text_key=[8, 9], label_key=11, class_names=['contradiction', 'neutral', 'entailment'])
train_data = dict(dataset=dict(_columns, files='data/glue/MNLI/train.tsv'))
val_data = dict(dataset=dict(_columns, files='data/glue/MNLI/dev_matched.tsv', label_key=15))
