# The source files of Python's own standard library, as bytes. It needs no download.
train_data = dict(dataset=dict(type='PackedText', files='stdlib:train', seq_len=128), batch_size=16)
val_data = dict(dataset=dict(type='PackedText', files='stdlib:val', seq_len=128), batch_size=64)
