import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """These tests draw few samples, the thorough ones included."""
    jax.config.update("jax_disable_most_optimizations", True)
