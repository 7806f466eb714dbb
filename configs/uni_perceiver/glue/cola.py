# Uni-Perceiver-MoE Base, fine-tuned on CoLA. Add --load-from with the pre-trained weights.
_base_ = ['sst2.py']

model = dict(tasks=dict(glue=dict(template='{a} This is {mask} .', words=['incorrect', 'correct'])))

_columns = dict(text_key=3, label_key=1, header=False)
train_data = dict(dataset=dict(_columns, files='data/glue/CoLA/train.tsv'))
val_data = dict(
    dataset=dict(_columns, files='data/glue/CoLA/dev.tsv'),
    metrics=[dict(type='Accuracy'), dict(type='Matthews')],
)
