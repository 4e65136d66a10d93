"""The operations of a speculative round that have Pallas kernels.

Each is one function with a `backend` argument, in front of a plain JAX reference and kernels for
TPU, Triton and Mosaic GPU. The back end that is named runs or raises; `obstacle` tells beforehand.
"""

from specjax_kernels import blocks
from specjax_kernels.attention import verification_attention
from specjax_kernels.backends import BACKENDS, obstacle
from specjax_kernels.residual import residual_mass, sample_residual

__all__ = [
    "BACKENDS",
    "blocks",
    "obstacle",
    "residual_mass",
    "sample_residual",
    "verification_attention",
]
