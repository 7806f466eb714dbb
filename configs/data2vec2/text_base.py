# data2vec 2.0 Base for text. What is not set here is as in the large recipe.
_base_ = ['text_large.py']

model = dict(
    hidden_size=768,
    num_layers=12,
    num_heads=12,
    mask_ratio=0.48,
    targets=dict(layer_norms=['instance'], final_norms=[]),
)

total_iters = 1_000_000
optimizer = dict(lr=2e-4)
