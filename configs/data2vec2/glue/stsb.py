# The base encoder, fine-tuned on STS-B. Add --load-from with the pre-trained weights.
_base_ = ['../../_base_/data2vec2_glue.py']

model = dict(num_classes=1)

_columns = dict(text_key=['sentence1', 'sentence2'], label_key='score', regression=True)
train_data = dict(dataset=dict(_columns, files='data/glue/STS-B/train.tsv'), batch_size=16)
val_data = dict(
    dataset=dict(_columns, files='data/glue/STS-B/dev.tsv'),
    metrics=[dict(type='Pearson'), dict(type='Spearman')],
)

total_iters = 3598
eval_iter_period = 360
optimizer = dict(lr=4e-5)
lr_config = dict(num_warmup_steps=214)
checkpoint_config = dict(best_metric='pearson')
