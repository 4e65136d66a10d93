"""The Pallas back end that this machine's accelerator runs, if it has one."""

import jax

from specjax_models.devices import backends

KERNELS = [] if jax.default_backend() == "cpu" else [backends.choose("auto").kernels]
