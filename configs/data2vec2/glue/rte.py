# The base encoder, fine-tuned on RTE. Add --load-from with the pre-trained weights.
_base_ = ['../../_base_/data2vec2_glue.py']

model = dict(num_classes=2)

_columns = dict(text_key=['sentence1', 'sentence2'])
train_data = dict(dataset=dict(_columns, files='data/glue/RTE/train.tsv'), batch_size=16)
val_data = dict(dataset=dict(_columns, files='data/glue/RTE/dev.tsv'))

total_iters = 2036
eval_iter_period = 204
lr_config = dict(num_warmup_steps=122)
