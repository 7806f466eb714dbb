# The base encoder, fine-tuned on SST-2. Add --load-from with the pre-trained weights.
_base_ = ['../../_base_/data2vec2_glue.py']

model = dict(num_classes=2)

_columns = dict(text_key='sentence')
train_data = dict(dataset=dict(_columns, files='data/glue/SST-2/train.tsv'), batch_size=32)
val_data = dict(dataset=dict(_columns, files='data/glue/SST-2/dev.tsv'))

total_iters = 20935
eval_iter_period = 2094
lr_config = dict(num_warmup_steps=1256)
