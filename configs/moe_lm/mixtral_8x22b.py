# Mixtral 8x22B on C4. To go on from the released weights, add --load-from with their Hugging Face folder.
_base_ = [
    '../_base_/models/mixtral_8x22b.py',
    '../_base_/datasets/c4_mlperf.py',
    '../_base_/schedules/mlperf_mixtral.py',
    '../_base_/default_runtime.py',
]

recompute = True
log_config = dict(period=1)
checkpoint_config = dict(iter_period=24, background=True)
