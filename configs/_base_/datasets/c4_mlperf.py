# The part of C4 (English, 3.0.1) that MLPerf Training's Mixtral benchmark uses, as JSON lines.
# The training folder holds the shards 768 to 1023.
_text = dict(type='PackedText', seq_len=32768, tokenizer='data/mixtral/tokenizer.json')

train_data = dict(
    dataset=dict(_text, files='data/c4/train/c4-train.*-of-01024.json'),
    batch_size=1,
    global_batch_size=256,
    num_workers=1,
)
val_data = dict(dataset=dict(_text, files='data/c4/c4-validation_24567exp.json'), batch_size=1)
