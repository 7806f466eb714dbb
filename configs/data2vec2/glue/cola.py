# The base encoder, fine-tuned on CoLA. Add --load-from with the pre-trained weights.
_base_ = ['../../_base_/data2vec2_glue.py']

model = dict(num_classes=2)

_columns = dict(text_key=3, label_key=1, header=False)
train_data = dict(dataset=dict(_columns, files='data/glue/CoLA/train.tsv'), batch_size=16)
val_data = dict(dataset=dict(_columns, files='data/glue/CoLA/dev.tsv'), metrics=[dict(type='Matthews')])

total_iters = 5336
eval_iter_period = 534
lr_config = dict(num_warmup_steps=320)
checkpoint_config = dict(best_metric='matthews')
