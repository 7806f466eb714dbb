# data2vec 2.0 Large for text: fairseq's large_text_only_task, which ran on 32 devices.
_base_ = [
    '../_base_/datasets/bookwiki.py',
    '../_base_/schedules/data2vec2_text.py',
    '../_base_/default_runtime.py',
]

model = dict(
    type='Data2VecText',
    vocab_size=50265,
    hidden_size=1024,
    num_layers=24,
    num_heads=16,
    num_masks=8,
    mask_ratio=0.5,
    decoder=dict(hidden_size=768, num_layers=5, kernel_size=9),
    targets=dict(layer_norms=['layer'], final_norms=['instance']),
    ema=dict(decay=0.9999, end_decay=0.99999, anneal_iters=100_000),
)

seed = 1
log_config = dict(period=200)
checkpoint_config = dict(iter_period=50_000, max_num_checkpoints=2)
