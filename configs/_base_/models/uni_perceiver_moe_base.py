# Uni-Perceiver-MoE Base. A recipe adds its tasks.
# The dense Uni-Perceiver Base has no gates, so for it use
#   --cfg-options model.moe=None "optimizer.paramwise_cfg.custom_keys={'gate.':None}"
# and in prompt tuning also optimizer.frozen=[].
model = dict(
    type='UniPerceiver',
    tokenizer='openai/clip-vit-base-patch16',  # Or the path of CLIP's bpe_simple_vocab_16e6.txt.gz.
    vocab_size=49411,
    hidden_size=768,
    num_layers=12,
    num_heads=12,
    ffn_hidden_size=3072,
    image_size=224,
    patch_size=16,
    max_frames=8,
    position_scale=160 / 224,  # The released weights were pre-trained on 160 pixels.
    random_time_offset=True,
    layer_scale=1e-3,
    drop_path=0.1,
    moe=dict(num_experts=8, top_k=2, condition='attribute', layers='even', noise='gaussian'),
)
