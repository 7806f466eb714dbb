# Books and Wikipedia, binarised by fairseq: train.bin, train.idx and dict.txt.
# For plain text, name the files and add tokenizer='FacebookAI/roberta-base'.
train_data = dict(
    dataset=dict(type='TextBlocks', files='data/bookwiki/train', seq_len=512),
    batch_size=2,
    global_batch_size=64,
    num_workers=1,
)
