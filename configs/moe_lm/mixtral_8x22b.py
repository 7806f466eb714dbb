# Mixtral 8x22B on C4. To continue from the released weights, add --load-from with their Hugging Face folder.
_base_ = [
    '../_base_/models/mixtral_8x22b.py',
    '../_base_/datasets/c4_mlperf.py',
    '../_base_/schedules/mlperf_mixtral.py',
    '../_base_/default_runtime.py',
]

# For 256 devices. Expert parallelism puts each of a layer's 8 experts on its own ranks.
parallel = dict(fsdp=True, expert=8)
recompute = True
log_config = dict(period=1)
checkpoint_config = dict(iter_period=24, background=True)
