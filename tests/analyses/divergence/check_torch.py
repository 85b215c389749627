"""PyTorch as the reference: `make test-torch`."""

import copy
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from torch import nn

import jaxtui
from benchmarks.programs import gpt2
from jaxtui import find_divergence
from jaxtui.testing import collect_stops
from tests.analyses.divergence.support import assert_parts, marked_line, normal

X = normal(0, 6, 8)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.norm, self.down = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8)

    def forward(self, x):
        h = self.norm(self.up(x))  # <- theirs
        h[:, :4] *= 2
        return x + self.down(h.relu_())


def weights_of(model):
    return {name: jnp.array(x.float().numpy()) for name, x in model.state_dict().items()}


def mlp(w, x, epsilon=1e-5):
    h = x @ w["up.weight"].T + w["up.bias"]
    h = jax.nn.standardize(h, epsilon=epsilon)  # <- here
    h = h * w["norm.weight"] + w["norm.bias"]
    h = jax.nn.relu(h.at[:, :4].multiply(2))
    return x + h @ w["down.weight"].T + w["down.bias"]


def test_the_stop_has_pytorchs_own_line_and_module():
    model = Mlp()
    port = functools.partial(mlp, weights_of(model))
    assert find_divergence(port, model, X) is None
    with collect_stops() as stops:
        jaxtui.compare(functools.partial(port, epsilon=1e-3), model, X)
    (stop,) = stops
    theirs = stop.comparison.theirs
    assert stop.place.lineno == marked_line(mlp)
    assert (theirs.lineno, theirs.module) == (marked_line(Mlp.forward, "<- theirs"), "norm")
    assert "self.norm(self.up(x))" in stop.notices[1]


def test_both_sides_may_be_closures_and_their_gradients_count():
    model, x = Mlp(), torch.tensor(np.array(X))
    weights = weights_of(model)

    def theirs():
        model(x).square().mean().backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    def ours(epsilon):
        return jax.grad(lambda w: jnp.square(mlp(w, X, epsilon)).mean())(weights)

    assert find_divergence(lambda: ours(1e-5), theirs) is None
    assert_parts(find_divergence(lambda: ours(1e-3), theirs), mlp)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_weight_that_differs_is_named_on_both_sides():
    model = Mlp()
    weights = weights_of(model)
    weights["down.weight"] = weights["down.weight"].at[1, 2].add(0.5)
    found = find_divergence(lambda x: mlp(weights, x), model, X)
    assert found.argument == "weights['down.weight']"
    assert "from the reference's down.weight" in found.description


def test_bfloat16_on_either_side_is_only_rounding():
    model = Mlp().bfloat16()
    weights, x = weights_of(model), X.astype(jnp.bfloat16)
    narrow = jax.tree.map(lambda w: w.astype(jnp.bfloat16), weights)
    for w in (weights, narrow):
        assert find_divergence(functools.partial(mlp, w), model, x) is None


def test_its_state_and_random_stream_stay_as_they_were():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    state, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert find_divergence(jnp.tanh, model, X) is not None
    assert all(torch.equal(x, state[name]) for name, x in model.state_dict().items())
    assert torch.equal(stream, torch.get_rng_state())


def test_a_function_that_names_nothing_of_pytorchs_gets_tensors_too():
    assert find_divergence(jax.nn.softmax, lambda x: x.softmax(-1), X) is None
    with pytest.raises(RuntimeError, match=r"The reference, Linear, has raised RuntimeError: mat1"):
        find_divergence(jnp.tanh, nn.Linear(3, 3), X)


def test_channels_last_is_held_against_channels_first():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 5, 3, 2, 1), nn.Tanh())
    images = normal(1, 2, 8, 8, 3)

    def port_with(padding):
        convs = [
            nnx.Conv(a, b, (3, 3), 2, padding=pad, rngs=nnx.Rngs(0))
            for a, b, pad in ((3, 4, 1), (4, 5, padding))
        ]
        for conv, theirs in zip(convs, model[::2], strict=True):
            conv.kernel[...] = theirs.weight.detach().permute(2, 3, 1, 0).numpy()
            conv.bias[...] = theirs.bias.detach().numpy()

        def port(x):
            h = nnx.relu(convs[0](x))
            h = convs[1](h)  # <- here
            return jnp.tanh(h)

        return port

    def reference(x):
        return model(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    assert find_divergence(port_with(1), reference, images) is None
    found = find_divergence(wrong := port_with("SAME"), reference, images)
    assert_parts(found, wrong)
    assert found.reference.module == "2"


@pytest.fixture(scope="module")
def pretrained():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    return model, gpt2.weights_of(model), jax.random.randint(jax.random.key(0), (1, 16), 0, 50_000)


def test_a_port_of_a_pretrained_model_is_found_equal(pretrained):
    model, weights, ids = pretrained
    assert find_divergence(functools.partial(jax.jit(gpt2.logits), weights), model, ids) is None


@pytest.mark.parametrize(
    ("right", "wrong", "module"),
    [
        ("jnp.arange(ids.shape[1])", "jnp.arange(ids.shape[1]) + 1", "transformer"),
        ("x.var(-1, keepdims=True)", "x.var(-1, keepdims=True, ddof=1)", "h.0.ln_1"),
        ("+ 1e-5", "+ 1e-6", "h.0.ln_1"),
        (
            "k.reshape(batch, tokens, HEADS, -1).transpose(0, 2, 1, 3)",
            "k.reshape(batch, HEADS, tokens, -1)",
            "h.0.attn",
        ),
        ("width // HEADS", "width", "h.0.attn"),
        ("jnp.tril", "jnp.triu", "h.0.attn"),
        ('mixed @ w["attn.c_proj.weight"]', 'mixed @ w["attn.c_proj.weight"].T', "h.0.attn.c_proj"),
        ("approximate=True", "approximate=False", "h.0.mlp.act"),
    ],
    ids=["positions", "variance", "epsilon", "heads", "scale", "mask", "transpose", "gelu"],
)
def test_a_mistake_in_that_port_is_found_on_its_line(pretrained, tmp_path, right, wrong, module):
    model, weights, ids = pretrained
    text, path = inspect.getsource(gpt2), tmp_path / "port.py"
    path.write_text(text.replace(right, wrong))
    exec(compile(path.read_text(), str(path), "exec"), port := {})
    found = find_divergence(functools.partial(jax.jit(port["logits"]), weights), model, ids)
    lineno = text.count("\n", 0, text.index(right)) + 1
    assert (found.lineno, found.reason, found.suspects) == (lineno, "different maths", ()), found
    assert found.reference.module.endswith(module)
