# Mixtral 8x7B: 46.7 billion parameters, of which a token uses 12.9 billion.
model = dict(
    type='MoELM',
    vocab_size=32000,
    hidden_size=4096,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    ffn_hidden_size=14336,
    max_positions=32768,
    moe=dict(num_experts=8, top_k=2, aux_loss='pooled', aux_loss_coef=0.02),
)
