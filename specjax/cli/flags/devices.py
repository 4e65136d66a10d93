"""This module has the flag that spreads the work over several devices."""

import argparse
import re

import jax
from jax.sharding import AxisType, Mesh

from specjax_models.devices.mesh import DATA, MODEL


def add_flag(parser: argparse.ArgumentParser) -> None:
    """Adds `--mesh` to a command."""
    parser.add_argument(
        "--mesh",
        metavar="DATAxMODEL",
        help="as in 2x4: rows over 2 replicas, each with the target in 4 shards and the rest whole",
    )


def mesh(text: str | None) -> Mesh | None:
    """Returns the mesh that a value such as "2x4" describes, or None without one."""
    if text is None:
        return None
    sizes = re.fullmatch(r"\s*(\d{1,9})\s*[x\N{MULTIPLICATION SIGN},]\s*(\d{1,9})\s*", text.lower())
    data, model = map(int, sizes.groups()) if sizes else (0, 0)
    if not data * model:
        raise ValueError(f"--mesh must be like 2x4, for data and model, not {text!r:.60}")
    if data * model > jax.device_count():
        raise ValueError(
            f"--mesh {data}x{model} needs {data * model} devices, and JAX has "
            f"{jax.device_count()} ({jax.default_backend()})"
        )
    return jax.make_mesh((data, model), (DATA, MODEL), axis_types=(AxisType.Auto,) * 2)
