"""Expert scatter, gather and feed-forward, in C++ and CUDA, with a plain PyTorch twin.

Importing this package compiles nothing. The native code is built when an op is first called.
"""

from imoe.ops.backends import backend, fallback_reason
from imoe.ops.ffn import expert_ffn
from imoe.ops.permute import Grouping, combine, gather, group_by_expert

__all__ = ['Grouping', 'backend', 'combine', 'expert_ffn', 'fallback_reason', 'gather', 'group_by_expert']
