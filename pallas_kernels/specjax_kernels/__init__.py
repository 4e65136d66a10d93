"""The operations of a speculative round that have Pallas kernels.

Each is one function with a `backend` argument, in front of a plain JAX reference, a TPU kernel
and a Triton kernel. The back end that is named runs or raises.
"""

from specjax_kernels.attention import verification_attention
from specjax_kernels.backends import BACKENDS
from specjax_kernels.residual import residual_mass, sample_residual

__all__ = ["BACKENDS", "residual_mass", "sample_residual", "verification_attention"]
