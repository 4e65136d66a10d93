"""This package turns a user's own JAX functions into a `Model`."""
