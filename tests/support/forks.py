"""Prints what calls do in forked processes. It is run as a process of its own, on a checkpoint."""

import os
import signal
import sys

import jax


def in_a_fork(name, call):
    if not (child := os.fork()):
        signal.alarm(120)  # ends a child that hangs
        try:
            call()
            print(name, "works", flush=True)
        except Exception as error:
            print(name, "refused" if '"spawn"' in str(error) else repr(error), flush=True)
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def load():
    import specjax as sj

    return sj.load(sys.argv[1], backend="xla", progress=False)


def start_and_load():
    jax.devices()
    return load()


def before_the_import():
    in_a_fork("JAX started in the child", start_and_load)
    jax.devices()
    in_a_fork("JAX started in the parent", load)


def after_the_import():
    import specjax as sj

    in_a_fork("early", lambda: sj.generate(load(), [1], max_new_tokens=1))
    model, key = load(), jax.random.key(0)
    decoder = sj.Decoder(model)
    state, pieces = sj.init(decoder, [1], key), sj.stream(model, [1])
    journal = sj.Journal(decoder, sj.step(decoder, state)[0])
    for name, call in {
        "load": load,
        "generate": lambda: sj.generate(model, [1]),
        "stream": lambda: sj.stream(model, [1]),
        "next": lambda: next(pieces),
        "rollout": lambda: sj.rollout(model, [1]),
        "init": lambda: sj.init(decoder, [1], key),
        "step": lambda: sj.step(decoder, state),
        "begin": lambda: journal.begin("r"),
        "forward": lambda: model.forward(state.tokens),
        "check": lambda: sj.check(model=model),
        "from_function": lambda: sj.from_function(lambda _, x: x, (), vocab_size=2),
        "language_model": sj.training.language_model,
    }.items():
        in_a_fork(name, call)
    print("parent", len(sj.step(decoder, state)[0].output()[0]))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    {"before": before_the_import, "after": after_the_import}[sys.argv[2]]()
