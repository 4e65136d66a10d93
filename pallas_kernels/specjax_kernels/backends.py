"""The names of the kernels' back ends."""

BACKENDS = (
    "xla",
    "pallas-tpu",
    "pallas-triton",
    "pallas-tpu-interpret",
    "pallas-triton-interpret",
)


def parse(backend: str) -> tuple[str, bool]:
    """Splits a name into its kernel ("xla", "tpu" or "triton") and whether to interpret it."""
    if backend not in BACKENDS:
        raise ValueError(f"unknown kernel back end {backend!r}; choose from {', '.join(BACKENDS)}")
    kernel = backend.removeprefix("pallas-").removesuffix("-interpret")
    return kernel, backend.endswith("-interpret")
