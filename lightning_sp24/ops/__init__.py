"""The operations on packed matrices, for eager code and for tracers.

Each is a registered operator, so that torch.compile, fake tensors and dispatch modes see it. Plain
eager calls skip the dispatcher, which costs more than the launch. None is differentiable: the
autograd functions above them own the gradients.
"""

# ruff: noqa: F401
from lightning_sp24.ops.batched import add_masked_decay_, select_masks_, tally
from lightning_sp24.ops.gemm import autocast_dtype, fp8_scale, matmul, prepare
from lightning_sp24.ops.masking import apply_mask, apply_mask_
from lightning_sp24.ops.packing import map_values, select_mask, sparsify, unpack
from lightning_sp24.ops.pruned import Part, merge_, refresh_, split_
from lightning_sp24.ops.registry import all_eager, is_eager, is_in_backward
