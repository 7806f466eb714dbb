"""The Triton backend, for NVIDIA GPUs. It needs no nvcc and makes no host sync.

Importing this package imports Triton. ``imoe/ops/reference.py`` says what each kernel computes.
"""

from imoe.ops.triton_kernels.experts import ffn as ffn
from imoe.ops.triton_kernels.experts import ffn_backward as ffn_backward
from imoe.ops.triton_kernels.loss import cross_entropy as cross_entropy
from imoe.ops.triton_kernels.permute import combine as combine
from imoe.ops.triton_kernels.permute import dots as dots
from imoe.ops.triton_kernels.permute import gather as gather
from imoe.ops.triton_kernels.permute import group as group
from imoe.ops.triton_kernels.routing import route as route
from imoe.ops.triton_kernels.routing import route_backward as route_backward
from imoe.ops.triton_kernels.routing import router_logits as router_logits
