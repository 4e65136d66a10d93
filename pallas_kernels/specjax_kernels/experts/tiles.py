"""This module sorts the tokens' choices by expert, into tiles of equal size.

A *pair* is one choice of one token, and is numbered `token * choices + choice`. A *tile* holds
pairs of one expert, so that it is one plain matrix product. An expert gets as many tiles as its
pairs fill, and so no pair is ever dropped.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

Inputs = Float[Array, "tokens #choices inputs"]
Chosen = Int[Array, "tokens choices"]
Stack = Shaped[Array, "layers experts outputs inputs"]
Outputs = Float[Array, "tokens choices outputs"]


class Tiles(NamedTuple):
    """`Tiles` says which pairs and which expert each tile has. Those that are in use come first.

    Attributes:
        used: The number of tiles that hold a pair.
        experts: Each tile's expert.
        pairs: The pair in each row of each tile, or -1.
        places: Each pair's row among the rows of all tiles. For padding it means nothing.
    """

    used: Int[Array, ""]
    experts: Int[Array, " tiles"]
    pairs: Int[Array, "tiles rows"]
    places: Int[Array, "tokens choices"]

    def gather(self, x: Inputs) -> Float[Array, "tiles rows inputs"]:
        """Returns the tiles' inputs, with zeros in their empty rows."""
        rows = self.pairs // (self.places.shape[1] // x.shape[1])
        return jnp.where(self.pairs[..., None] >= 0, x.reshape(-1, x.shape[2])[rows], 0)

    def scatter(self, y: Float[Array, "tiles rows outputs"]) -> Outputs:
        """Returns the tiles' results in the order of the pairs."""
        return jnp.take(y.reshape(-1, y.shape[2]), self.places, axis=0, mode="clip")


def tile_rows(chosen: Chosen, experts: int, least: int, most: int) -> int:
    """Returns a power of two that holds an expert's pairs, unless it has far above its share."""
    wanted = min(max(2 * chosen.size // experts, least), most)
    return 1 << (wanted - 1).bit_length()


def tiles_of(chosen: Chosen, experts: int, rows: int) -> Tiles:
    """Returns the tiles of so many `rows` for these choices, with room for any choices."""
    keys = jnp.where(chosen < 0, experts, chosen).reshape(-1)  # padding is sorted to the end
    order = jnp.argsort(keys).astype(jnp.int32)
    counts = jnp.sum(keys[:, None] == jnp.arange(experts)[None, :], axis=0, dtype=jnp.int32)
    needed = -(-counts // rows)
    first_pair, first_tile = jnp.cumsum(counts) - counts, jnp.cumsum(needed) - needed

    # Each expert leaves fewer than `rows` rows empty, and has at most one pair of each token.
    room = (keys.size + min(experts, keys.size) * (rows - 1)) // rows
    tile = jnp.arange(min(room, experts * -(-len(chosen) // rows)), dtype=jnp.int32)
    owner = jnp.sum(first_tile[None, :] <= tile[:, None], axis=1, dtype=jnp.int32) - 1
    rank = ((tile - first_tile[owner]) * rows)[:, None] + jnp.arange(rows, dtype=jnp.int32)[None, :]
    pairs = jnp.where(rank < counts[owner][:, None], order[first_pair[owner][:, None] + rank], -1)
    places = jnp.argsort(order).reshape(chosen.shape) + (first_tile * rows - first_pair)[chosen]
    return Tiles(needed.sum(dtype=jnp.int32), owner, pairs, places)
