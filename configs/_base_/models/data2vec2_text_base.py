# The base encoder, with RoBERTa's vocabulary. It has the sizes of roberta-base.
model = dict(vocab_size=50265, hidden_size=768, num_layers=12, num_heads=12)
