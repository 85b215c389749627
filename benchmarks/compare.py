"""`jaxtui.find_divergence` on an 80 M-parameter transformer, and how its matching scales."""

import functools
import gc
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxtui
from benchmarks.programs import gpt2
from benchmarks.table import memory_row, row, seconds
from jaxtui.analyses.divergence.matching.matcher import Matcher
from jaxtui.base import heap

RUNS = 3
TOKENS = 16


def measure():
    large = {one: [_in_new_process(one, 6, 768, 50_257) for _ in range(RUNS)] for one in (0, 1)}
    for has_mistake, name in enumerate(("a correct rewrite", "to a mistake in the last layer")):
        times, both = ([run[key] for run in large[has_mistake]] for key in ("seconds", "both"))
        yield row(f"82 M parameters, {name}", times, "the first call of both", both)
    shallow, deep = ([_in_new_process(1, n, 96, 512) for _ in range(RUNS)] for n in (6, 60))
    for key, name in (("matching", "matching"), ("seconds", "to the mistake")):
        yield row(
            f"{name}, 60 layers", [x[key] for x in deep], "6 layers", [x[key] for x in shallow]
        )
    bounded, free = (_in_new_process(1, 12, 192, 512, 256, x, 2) for x in ("64MiB", "4GiB"))
    for at, call in enumerate(("the first comparison", "a second one, with all compiled")):
        work = f"growth in {call}, `JAXTUI_MAX_RECORDING=64MiB`"
        yield memory_row(work, bounded["growth"][at], "4GiB", free["growth"][at])


def _in_new_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.compare", json.dumps(arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=600).stdout)


def rewritten(weights, ids, slip=None):
    """Other operations in another layout. `slip` is the layer with a wrong scale."""

    def norm(x, w, name):
        return jax.nn.standardize(x, epsilon=1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, w, name):
        return jnp.einsum("ti,io->to", x, w[f"{name}.weight"]) + w[f"{name}.bias"]

    tokens = ids.shape[1]
    x = weights["wte.weight"][ids[0]] + weights["wpe.weight"][:tokens]
    for number, w in enumerate(weights["layers"]):
        qkv = dense(norm(x, w, "ln_1"), w, "attn.c_attn").reshape(tokens, 3, gpt2.HEADS, -1)
        q = qkv[:, 0] * (qkv.shape[-1] + (number == slip)) ** -0.5
        scores = jnp.einsum("qhd,khd->qhk", q, qkv[:, 1])
        probs = jax.nn.softmax(scores, where=jnp.tri(tokens, dtype=bool)[:, None])
        x += dense(jnp.einsum("qhk,khd->qhd", probs, qkv[:, 2]).reshape(x.shape), w, "attn.c_proj")
        x += dense(jax.nn.gelu(dense(norm(x, w, "ln_2"), w, "mlp.c_fc")), w, "mlp.c_proj")
    return jnp.einsum("td,vd->tv", norm(x, weights, "ln_f"), weights["wte.weight"])[None]


def _weights(depth, width, vocabulary):
    draws = np.random.default_rng(0)

    def part(name, *shape):
        weight = draws.standard_normal(shape, np.float32) * shape[0] ** -0.5 + (len(shape) == 1)
        bias = draws.standard_normal(shape[-1], np.float32) / 10
        return {f"{name}.weight": jnp.asarray(weight), f"{name}.bias": jnp.asarray(bias)}

    layers = [
        part("ln_1", width) | part("attn.c_attn", width, 3 * width)
        | part("attn.c_proj", width, width) | part("ln_2", width)
        | part("mlp.c_fc", width, 4 * width) | part("mlp.c_proj", 4 * width, width)
        for _ in range(depth)
    ]  # fmt: skip
    ends = part("wte", vocabulary, width) | part("wpe", 1024, width) | part("ln_f", width)
    return ends | {"layers": layers}


def _resident(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def _measured(work):
    """Its seconds, and how far the resident memory rises above what is in use before it."""
    gc.collect()
    heap.trim()
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")  # Linux then forgets the peak so far.
    before = _resident("VmRSS")
    return seconds(work), _resident("VmHWM") - before


def _run(has_mistake, depth, width, vocabulary, tokens=TOKENS, limit="1GiB", calls=1):
    os.environ["JAXTUI_MAX_RECORDING"] = limit
    weights, ids = _weights(depth, width, vocabulary), jnp.arange(tokens)[None] * 7 % vocabulary
    ours = jax.jit(functools.partial(rewritten, slip=depth - 1 if has_mistake else None))
    theirs, matching, match = jax.jit(gpt2.logits), [], Matcher.__init__
    both = seconds(lambda: (ours(weights, ids), theirs(weights, ids)))
    Matcher.__init__ = lambda *given: matching.append(seconds(lambda: match(*given)))

    def compare():
        found = jaxtui.find_divergence(ours, theirs, weights, ids)
        assert "slip" in found.source if has_mistake else found is None, found

    spent, growth = zip(*(_measured(compare) for _ in range(calls)), strict=True)
    return {"seconds": spent[0], "both": both, "matching": sum(matching), "growth": growth}


if __name__ == "__main__":
    print(json.dumps(_run(*json.loads(sys.argv[1]))))
