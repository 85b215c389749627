"""Generates pairs of programs that are correct rewrites of each other, and mistakes in one.

`python -m tests.analyses.divergence.rewrites 0 99` counts the answers for more seeds.
"""

import random
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

import jaxtui

TOKENS, WIDTH = 6, 16
# Each block takes `x` and its own weights `w`, in ways that compute the same. {{a|b}} is right as
# `a`, and a mistake as `b`.
BLOCKS = {
    "dense": [
        "x = x @ {{w[0]|w[0].T}} {{+|-}} w[1, 0]",
        'y = jnp.einsum("{{ti,io|ti,oi}}->to", x, w[0])\nx = w[1, {{0|1}}] + y',
        "y = x[:, :8] @ w[0, :8]\nz = x[:, 8:] @ w[0, {{8:|:8}}]\nx = y + (z + w[1, 0])",
        "y = {{w[0].T|w[0]}} @ x.T\nx = y.T + w[1, 0]",
    ],
    "activation": [
        "x = x + jax.nn.{{silu|gelu}}(x @ w[0])",
        "h = x @ w[0]\ng = jax.nn.sigmoid({{h|1.702 * h}})\nx = x + {{h * g|g}}",
        "h = x @ w[0]\nh = h / (1 + jnp.exp({{-h|h}}))\nx = h + x",
    ],
    "gelu": [
        "x = jax.nn.gelu(2 * x, approximate={{False|True}})",
        "h = 2 * x\nx = h * (1 + jax.lax.erf(h / {{2**0.5|2}})) / 2",
    ],
    "norm": [
        "x = jax.nn.standardize(x, axis={{-1|0}}, epsilon=1e-5, variance=x.var(-1, keepdims=True))"
        "\nx = x * (1 + w[0, {{0|2}}])",
        "mean = x.mean({{-1|0}}, keepdims=True)\nvar = x.var(-1, keepdims=True, ddof={{0|1}})\n"
        "x = (x - mean) / jnp.sqrt(var + {{1e-5|1e-2}})\nx = x + x * w[0, 0]",
        "c = x - x.sum(1)[:, None] / {{16|15}}\n"
        "scale = jax.lax.rsqrt((c * c).mean(1) + {{1e-5|1e-3}})\n"
        "x = c * scale[:, None] * ({{1|0}} + w[0, 0])",
    ],
    "attention": [
        "q, k, v = ((x @ w[i]).reshape(6, 2, 8) for i in range(3))\n"
        's = jnp.einsum("qhd,khd->{{hqk|hkq}}", q, k)\n'
        "s = s / {{8|16}} ** 0.5\n"
        "s = jnp.where(jnp.{{tril|triu}}(jnp.ones((6, 6), bool)), s, -1e9)\n"
        "p = jax.nn.softmax(s, axis={{-1|-2}})\n"
        'y = jnp.einsum("hqk,khd->{{qhd|hqd}}", p, v).reshape(6, 16)\n'
        "x = x + y",
        "heads = []\nfor h in range(2):\n"
        "    q, k, v = (x @ w[i, :, 8 * h : 8 * h + 8] for i in range(3))\n"
        "    s = (q * {{8**-0.5|0.25}}) @ k.T\n"
        "    e = jnp.exp(s) * (jnp.arange(6)[:, None] {{>=|<=}} jnp.arange(6))\n"
        "    p = e / e.sum({{1|0}}, keepdims=True)\n"
        "    heads.append(p @ v)\n"
        "x = x + jnp.concatenate({{heads|heads[::-1]}}, 1)",
        "qkv = x @ jnp.concatenate([w[0], w[1], w[2]], 1)\n"
        "q, k, v = jnp.split(qkv, 3, -1)\n"
        "q = q.{{reshape(6, 2, 8).swapaxes(0, 1)|reshape(2, 6, 8)}}\n"
        "k, v = (a.reshape(6, 2, 8).swapaxes(0, 1) for a in (k, v))\n"
        "s = q @ k.swapaxes(1, 2) * {{8**-0.5|0.125}}\n"
        "s = s + jnp.triu(jnp.full((6, 6), -jnp.inf), {{1|2}})\n"
        "y = jax.nn.softmax(s) @ v\n"
        "y = {{y.swapaxes(0, 1)|y}}.reshape(6, 16)\n"
        "x = y + x",
    ],
    "layers": [
        "for i in range(3):\n    h = jnp.tanh(x @ w[i])\n    x = x + {{0.5|0.55}} * h",
        "def layer(x, m):\n    h = jnp.{{tanh|sin}}(x @ m)\n    return x + h / {{2|3}}, None\n"
        "x = jax.lax.scan(layer, x, w)[0]",
        "def step(i, x):\n    h = 2 * jax.nn.sigmoid({{2|1}} * x @ w[i]) - 1\n"
        "    return x + h / 2\n"
        "x = jax.lax.fori_loop(0, 3, step, x)",
    ],
    "rows": [
        "x = jax.vmap(lambda row: row / jnp.linalg.norm(row, {{2|1}}))(x)\nx = {{4|3}} * x",
        "n = jnp.sqrt((x**{{2|4}}).sum(-1, keepdims=True))\nx = 4 * x / n",
    ],
    "running": [
        "x = jnp.cumsum(x, {{0|1}}) / jnp.arange({{1, 7|2, 8}})[:, None]",
        "y = jnp.tril(jnp.ones((6, 6)), {{0|1}}) @ x\nx = y / ({{1|2}} + jnp.arange(6.0))[:, None]",
    ],
}
_CHOICE = re.compile(r"\{\{(.*?)\|(.*?)\}\}")


@dataclass
class Pair:
    healthy: str
    wrong: str
    reference: str
    lineno: int
    arguments: tuple


def generate(seed):
    rng = random.Random(seed)
    kinds = rng.choices(list(BLOCKS), k=rng.randint(2, 4))
    ours, theirs = (_function([rng.choice(BLOCKS[kind]) for kind in kinds]) for _ in range(2))
    mistake = rng.choice(list(_CHOICE.finditer(ours)))
    wrong = ours[: mistake.start()] + mistake[2] + ours[mistake.end() :]
    draws = np.random.default_rng(seed)
    x = draws.normal(size=(TOKENS, WIDTH)).astype(np.float32)
    weights = [(draws.normal(size=(3, WIDTH, WIDTH)) / 4).astype(np.float32) for _ in kinds]
    texts = (_CHOICE.sub(r"\1", text) for text in (ours, wrong, theirs))
    return Pair(*texts, ours.count("\n", 0, mistake.start()) + 1, (x, weights))


def _function(blocks):
    body = "\n".join(f"w = weights[{at}]\n{block}" for at, block in enumerate(blocks))
    lines = "".join(f"    {line}\n" for line in [*body.splitlines(), "return x"])
    return f"import jax, jax.numpy as jnp\ndef f(x, weights):\n{lines}"


def _compiled(text, path):
    path.write_text(text)
    exec(compile(text, str(path), "exec"), names := {})
    return jax.jit(names["f"])


def answers(seed, folder):
    """The pair, and what is found in its healthy version and in the one with the mistake."""
    pair = generate(seed)
    healthy, wrong, reference = (
        _compiled(getattr(pair, name), Path(folder) / f"{name}_{seed}.py")
        for name in ("healthy", "wrong", "reference")
    )
    found = (jaxtui.find_divergence(f, reference, *pair.arguments) for f in (healthy, wrong))
    return pair, *found


def grade(pair, found):
    if found is None:
        return "missed"
    if found.lineno == pair.lineno and found.reason == "different maths":
        return "its line, among suspects" if found.suspects else "its line"
    is_listed = pair.lineno in [found.lineno, *(suspect.lineno for suspect in found.suspects)]
    return "listed as a suspect" if is_listed else "wrong"


if __name__ == "__main__":
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
            pair, alarm, found = answers(seed, folder)
            counts[verdict := grade(pair, found)] += 1
            counts["false alarm"] += alarm is not None
            if alarm or not verdict.startswith("its line"):
                line = pair.wrong.splitlines()[pair.lineno - 1].strip()
                print(f"\n{seed}: {verdict}. Line {pair.lineno}: {line}\n{alarm or found}")
    print(dict(counts))
