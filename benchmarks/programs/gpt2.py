"""A JAX port of Hugging Face's GPT-2. A test plants mistakes in it, and a benchmark times it."""

import jax
import jax.numpy as jnp

HEADS = 12


def weights_of(model):
    flat = {k: jnp.asarray(x.numpy()) for k, x in model.transformer.state_dict().items()}
    layers = [
        {k.split(".", 2)[2]: x for k, x in flat.items() if k.startswith(f"h.{i}.")}
        for i in range(model.config.n_layer)
    ]
    return {k: x for k, x in flat.items() if not k.startswith("h.")} | {"layers": layers}


def norm(x, w, name):
    mean = x.mean(-1, keepdims=True)
    variance = x.var(-1, keepdims=True)
    x = (x - mean) / jnp.sqrt(variance + 1e-5)
    return x * w[f"{name}.weight"] + w[f"{name}.bias"]


def attention(x, w):
    batch, tokens, width = x.shape
    qkv = x @ w["attn.c_attn.weight"] + w["attn.c_attn.bias"]
    q, k, v = jnp.split(qkv, 3, axis=-1)
    q = q.reshape(batch, tokens, HEADS, -1).transpose(0, 2, 1, 3)
    k = k.reshape(batch, tokens, HEADS, -1).transpose(0, 2, 1, 3)
    v = v.reshape(batch, tokens, HEADS, -1).transpose(0, 2, 1, 3)
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k)
    scores = scores / jnp.sqrt(width // HEADS)
    scores = jnp.where(jnp.tril(jnp.ones((tokens, tokens), bool)), scores, -1e9)
    probs = jax.nn.softmax(scores, axis=-1)
    mixed = jnp.einsum("bhqk,bhkd->bhqd", probs, v)
    mixed = mixed.transpose(0, 2, 1, 3).reshape(batch, tokens, width)
    return mixed @ w["attn.c_proj.weight"] + w["attn.c_proj.bias"]


def mlp(x, w):
    hidden = x @ w["mlp.c_fc.weight"] + w["mlp.c_fc.bias"]
    hidden = jax.nn.gelu(hidden, approximate=True)
    return hidden @ w["mlp.c_proj.weight"] + w["mlp.c_proj.bias"]


def logits(weights, ids):
    x = weights["wte.weight"][ids]
    x = x + weights["wpe.weight"][jnp.arange(ids.shape[1])]
    for w in weights["layers"]:
        x = x + attention(norm(x, w, "ln_1"), w)
        x = x + mlp(norm(x, w, "ln_2"), w)
    return norm(x, weights, "ln_f") @ weights["wte.weight"].T
