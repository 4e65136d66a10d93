"""This package holds the native CPU kernels: C++ that is compiled on first use for `jax.ffi`."""
