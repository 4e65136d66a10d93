"""The native CPU kernels: C++ that is compiled on first use and called through `jax.ffi`."""
