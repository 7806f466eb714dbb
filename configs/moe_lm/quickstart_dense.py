# The quickstart without experts. A token passes through the same feed-forward width: 2 x 128 there, 256 here.
_base_ = 'quickstart.py'

model = dict(moe=None, ffn_hidden_size=256)
