"""One script, for a process alone or for each of several under `jax.distributed`."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

import specjax as sj
from tests.scale.meshes import PROMPTS


def work(target_folder, draft_folder, out, mesh):
    target = sj.load(target_folder, mesh=mesh, backend="xla", progress=False)
    draft = sj.load(draft_folder, mesh=mesh, backend="xla", replicate=True, progress=False)
    options = {"draft": draft, "k": 2, "max_new_tokens": 8, "batch_size": 2}
    results = sj.generate(target, PROMPTS, temperature=[0, 0, 1, 1, 0], **options)

    decoder = sj.Decoder(target, draft=draft, k=2)
    sj.save(out / "state", decoder, sj.init(decoder, PROMPTS[:2], jax.random.key(0)))
    state, _ = sj.step(decoder, sj.resume(out / "state", decoder))

    texts = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.int32)
    heads = sj.drafters.Medusa.create(target, depth=2)
    trained = sj.training.train(heads, target, texts, out / "run", steps=4, batch_size=4)
    return {
        "tokens": [result.tokens for result in results],
        "manifests": [result.manifest.digest for result in results],
        "stepped": state.output(),
        "loss": trained.scores[-1].loss,
    }


if __name__ == "__main__":
    port, index, shape, *folders = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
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
    found = work(*map(Path, folders), mesh)
    (Path(folders[-1]) / f"{index}.json").write_text(json.dumps(found))
