# The encoder of ViT-B/16, which MAE and ViTClassifier share.
model = dict(
    image_size=224, patch_size=16, hidden_size=768, num_layers=12, num_heads=12, ffn_hidden_size=3072
)
