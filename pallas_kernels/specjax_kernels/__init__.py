"""This package holds the operations of a speculative round that have Pallas kernels.

Each operation is one function whose `backend` argument selects a plain JAX reference, or a kernel
for TPU, Triton or Mosaic GPU. The back end that is named either runs or raises, and never falls
back to another. `obstacle` tells beforehand whether it would raise.
"""

from specjax_kernels import blocks
from specjax_kernels.attention import verification_attention
from specjax_kernels.backends import BACKENDS, RING_MULTIPLE, obstacle
from specjax_kernels.experts import expert_matmul
from specjax_kernels.residual import residual_mass, sample_residual
from specjax_kernels.writing import compact, store

__all__ = [
    "BACKENDS",
    "RING_MULTIPLE",
    "blocks",
    "compact",
    "expert_matmul",
    "obstacle",
    "residual_mass",
    "sample_residual",
    "store",
    "verification_attention",
]
