# Mixtral 8x22B: 140.6 billion parameters, of which a token uses 39.2 billion.
model = dict(
    type='MoELM',
    vocab_size=32000,
    hidden_size=6144,
    num_layers=56,
    num_heads=48,
    num_kv_heads=8,
    ffn_hidden_size=16384,
    max_positions=65536,
    moe=dict(num_experts=8, top_k=2, aux_loss='pooled', aux_loss_coef=0.001),
)
