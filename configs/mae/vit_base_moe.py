# MAE ViT-B/16 with 8 experts in every second block of the encoder.
# With dense weights in --load-from, each expert starts as a copy of the dense layer. The schedule is the
# dense one, and has not been tuned.
_base_ = ['vit_base.py']

model = dict(moe=dict(num_experts=8, top_k=2, layers='odd'))
