# What the GLUE tasks share. RoBERTa's tokenizer gives the ids of fairseq's GPT-2 BPE and dictionary together.
_dataset = dict(type='LabelledText', tokenizer='FacebookAI/roberta-base')
train_data = dict(dataset=_dataset)
val_data = dict(dataset=_dataset, batch_size=32, metrics=[dict(type='Accuracy')])
