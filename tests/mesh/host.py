"""One script, for a process alone or for each of several under `jax.distributed`."""

import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import specjax as sj
from tests.mesh.meshes import PROMPTS


def work(target_folder, draft_folder, out, mesh, job):
    """Returns the results of decoding and, if the `job` is "train", of training too."""
    target = sj.load(target_folder, mesh=mesh, backend="xla", progress=False)
    draft = sj.load(draft_folder, mesh=mesh, backend="xla", replicate=True, progress=False)
    options = {"draft": draft, "k": 2, "max_new_tokens": 8, "batch_size": 2}
    results = sj.generate(target, PROMPTS, temperature=[0, 0, 1, 1, 0], **options)

    decoder = sj.Decoder(target, draft=draft, k=2)
    sj.save(out / "state", decoder, sj.init(decoder, PROMPTS[:2], jax.random.key(0)))
    state, _ = sj.step(decoder, sj.resume(out / "state", decoder))

    rollouts = sj.rollout(target, PROMPTS, max_new_tokens=4, batch_size=2)

    found = {
        "tokens": [result.tokens for result in results],
        "manifests": [result.manifest.digest for result in results],
        "stepped": state.output(),
        "rollouts": rollouts.output(),
    }
    if job == "train":
        texts = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.int32)
        heads = sj.drafters.Medusa.create(target, depth=2)
        trained = sj.training.train(heads, target, texts, out / "run", steps=4, batch_size=4)
        found["loss"] = trained.scores[-1].loss
    return found


def require_refusals(folder, mesh):
    """Of what would fail deep inside JAX, or leave the other process waiting."""
    others = [device for device in jax.devices() if device not in jax.local_devices()]
    with pytest.raises(ValueError, match="the mesh has no device of process"):
        sj.load(folder, mesh=Mesh(others, ("model",)))
    with pytest.raises(ValueError, match="the check runs in one process"):
        sj.check(model=sj.load(folder, mesh=mesh, progress=False))


if __name__ == "__main__":
    port, index, shape, job, *folders = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version__.startswith("0.10."):  # as in conftest.py, these compile more quickly
        os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = jax.make_mesh(tuple(map(int, shape.split("x"))), ("data", "model"))
    assert len(mesh.local_devices) == 2
    require_refusals(folders[0], mesh)
    found = work(*map(Path, folders), mesh, job)
    (Path(folders[-1]) / f"{index}.json").write_text(json.dumps(found))
