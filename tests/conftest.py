import jax

# A stray broadcast is an error in the tests.
jax.config.update("jax_numpy_rank_promotion", "raise")
