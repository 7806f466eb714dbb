# The seed, logging and checkpoint settings that the recipes start from.
seed = 0
log_level = 'INFO'
log_config = dict(period=50)
checkpoint_config = dict(max_num_checkpoints=3)
model_device = 'auto'
