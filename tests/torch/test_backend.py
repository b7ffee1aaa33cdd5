"""`torch.compile(backend="texpr")`, and `tx.compile` of an exported program."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as f

import texpr as tx
from tests.torch.comparing import assert_all_close, assert_matches_eager, results_and_gradients
from texpr.runtime.calls import Caller

pytestmark = pytest.mark.models


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def _put(x, ids):
    y = x.clone()
    y[:, 1::2] = 0.5
    y[ids[0] % 5] += 1
    y[y > 1] = -1
    y[0] = x[-1]
    return y


# Each takes x, which is [B, 6, L], and ids, which is [B, L] with values below 6.
FUNCTIONS = {
    "arithmetic": lambda x, ids: (
        (x.sin() * 2 - x / 3).abs().add(1).log().pow(1.5)
        + torch.div(ids, -4, rounding_mode="trunc")[:, None]
        + (ids % -4).sum() / x.shape[2] ** 0.5
    ),
    "activations": lambda x, ids: (
        f.gelu(x)
        + f.gelu(x, approximate="tanh")
        + f.silu(x)
        + f.relu(x).tanh()
        + f.elu(x).sigmoid()
        + f.softplus(x).clamp(0.5, 1)
    ),
    "views": lambda x, ids: (
        x.permute(2, 0, 1)[1:, :, ::2].flatten(1).roll(2, 0).flip(1),
        *x.unbind(1),
        x.unfold(2, 3, 2).sum(-1),
        x.diagonal(1, 1, 2) * 2,
    ),
    "joins": lambda x, ids: (
        torch.cat([x, x.repeat(1, 2, 1), x.split([2, 4], 1)[1]], 1).triu(1),
        f.pad(x, (1, 2, -1, 0), value=3),
        f.pad(x, (2, 1), "reflect"),
    ),
    "reductions": lambda x, ids: (
        x.amax(1),
        x.min(2),
        x.var(1),
        x.mean((0, 2)),
        x.cumsum(2),
        x.logsumexp(0),
        (x > 0).any(1),
        x.prod(1),
        x.sort(1),
        x.topk(2, 1),
    ),
    "indexing": lambda x, ids: (
        x.gather(1, ids[:, None]),
        x[:, ids[0]],
        x.scatter_add(1, ids[:, None], x[:, :1]),
        f.embedding(ids, x[0], padding_idx=2),
        _put(x, ids),
    ),
    "losses": lambda x, ids: (
        f.cross_entropy(x, ids, ignore_index=1),
        f.cross_entropy(x[..., 0], ids[:, 0], x[0, :, 0].detach().abs(), reduction="none"),
    ),
    "norms": lambda x, ids: (
        f.layer_norm(x, x.shape[2:], x[0, 0], x[1, 0]),
        f.group_norm(x, 3, x[0, :, 0]),
        f.batch_norm(x, None, None, training=True),
        f.normalize(x),
    ),
    "windows": lambda x, ids: (
        f.max_pool2d(x, 3, 2, 1),
        f.avg_pool1d(x, 2),
        f.interpolate(x, scale_factor=2),
        f.conv_transpose1d(x, x[0, :, None, :3], stride=2, groups=2),
    ),
    "attention": lambda x, ids: (
        f.scaled_dot_product_attention(x[None], x[None, :, :4], x[None, :, 2:], is_causal=True),
        f.scaled_dot_product_attention(*[x[None]] * 3, ids[None, :, None, :6] > 3),
    ),
    "types": lambda x, ids: (
        x.detach().bfloat16() + 1,
        ids.bool() ^ (ids > 2.5),
        ids.to(torch.uint8) << 2,
        torch.arange(x.shape[2]).double() / 3,
        torch.where(ids > 2, 0.5, ids),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_eager(name):
    cases = [(leaf(batch, 6, length), torch.randint(6, (batch, length))) for batch, length in ((5, 9), (7, 15))]
    assert assert_matches_eager(FUNCTIONS[name], *cases, tolerance=1e-4) == (1, [])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(0, 3),
        lambda x: x[:, 1:, ::2, 2:-1],
        lambda x: x[:, :1].expand(-1, 5, -1, -1),
        lambda x: x[0].unfold(2, 3, 1),
    ],
)
def test_inputs_keep_their_strides_without_a_copy(view, monkeypatch):
    passed, run = [], Caller.run
    monkeypatch.setattr(Caller, "run", lambda self, values, *rest: passed.extend(values) or run(self, values, *rest))
    compiled = torch.compile(lambda x: (x * 2, x.sum(1)), backend="texpr", dynamic=True)
    for shape in [(4, 6, 9, 11), (7, 8, 13, 10)]:
        x = view(torch.randn(shape))
        doubled, total = compiled(x)
        torch.testing.assert_close((doubled, total), (x * 2, x.sum(1)))
        assert doubled.stride() == (x * 2).stride()
        assert x.data_ptr() in [array.ctypes.data for array in passed if array.flags.c_contiguous]


def test_a_network_in_channels_last_that_trains():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=4)
    )
    images = (
        torch.randn(shape).contiguous(memory_format=torch.channels_last) for shape in [(4, 3, 17, 22), (5, 3, 26, 19)]
    )
    assert assert_matches_eager(
        model.to(memory_format=torch.channels_last), *((x,) for x in images), tolerance=1e-3
    ) == (1, [])
    assert model[1].num_batches_tracked == 4


def test_parameters_stay_the_modules():
    model, x = nn.Linear(8, 4), torch.randn(3, 8)
    compiled = torch.compile(model, backend="texpr")
    with torch.no_grad():
        for change in (
            lambda: None,
            lambda: model.weight.data.mul_(2),
            lambda: setattr(model.bias, "data", torch.ones(4)),
        ):
            change()
            torch.testing.assert_close(compiled(x), model(x))


def test_views_of_results_share_their_memory_and_inputs_are_changed():
    def function(x):
        x.add_(1)
        y = x * 2
        return y, y[1:], x.T

    x = torch.zeros(3, 2)
    y, tail, turned = torch.compile(function, backend="texpr")(x)
    tail.zero_()
    assert y.tolist() == [[2, 2], [0, 0], [0, 0]] and x.sum() == 6 and turned.data_ptr() == x.data_ptr()


def test_what_texpr_lacks_runs_in_torch_with_one_message():
    def function(x):
        y = torch.special.i0(x.tanh()) + x
        return torch.linalg.inv(y @ y.T + torch.eye(x.shape[0])).exp() / y.shape[1], torch.special.i0(y).T

    share, (message,) = assert_matches_eager(function, (leaf(4, 6),), (leaf(5, 7),), tolerance=1e-4)
    assert 0.5 < share < 1
    assert all(name in message for name in ("aten.i0 x 2", "aten.linalg_inv_ex", "aten.special_i1"))


def test_a_size_from_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        cases = (torch.randn(9),), (-torch.ones(5),)
        assert "aten.nonzero" in assert_matches_eager(lambda x: (x * 2).nonzero().float().sqrt() + 1, *cases)[1][0]


def test_numbers_that_change():
    compiled, x = torch.compile(lambda x, n, a: x[:, :n] * a + n, backend="texpr", dynamic=True), torch.randn(4, 9)
    for n, a in [(3, 0.5), (5, 0.5), (-2, 0.25), (-4, 1.5), (-3, 2.5)]:
        torch.testing.assert_close(compiled(x, n, a), x[:, :n] * a + n)


def test_dropout_follows_torchs_seed():
    compiled, x = torch.compile(lambda x: f.dropout(x, 0.25), backend="texpr"), torch.ones(200, 100, requires_grad=True)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(0)
    assert torch.equal(first, compiled(x)) and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.02 and first.detach().max() == pytest.approx(4 / 3)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_attention_without_dropout_draws_no_random_number():
    x = torch.randn(1, 2, 5, 8)
    before = torch.get_rng_state()
    torch.compile(lambda x: f.scaled_dot_product_attention(x, x, x), backend="texpr")(x)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("place", [-1, 5])
def test_an_index_out_of_range_is_an_error(place):
    with pytest.raises(IndexError, match="out of range"):
        torch.compile(f.embedding, backend="texpr")(torch.tensor([0, place]), torch.randn(5, 3))


@pytest.mark.parametrize(("target", "suffix"), [("bang", "mlu"), ("xpu", "xpu"), ("cuda", "cu")])
def test_a_simulator_checks_a_function_and_its_source_is_saved(target, suffix, tmp_path):
    def function(x, w):
        return f.rms_norm(f.silu(x @ w), w.shape[1:])

    options, args = {"target": target, "simulate": True, "export": tmp_path}, (leaf(9, 32), leaf(32, 48))
    compiled = torch.compile(function, backend="texpr", options=options)
    for got, wanted in zip(*(results_and_gradients(each, args, {}) for each in (compiled, function))):
        assert_all_close(got, wanted, 1e-4)
    assert sorted(path.parent.name.split("_")[1] for path in tmp_path.glob(f"*/*.{suffix}")) == ["backward", "forward"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chip": "bang"}, "no option 'chip'"),
        ({"target": "tpu"}, "unknown target"),
        ({"simulate": True}, "needs a target"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="texpr", options=options)(torch.ones(2))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(3, 16, 3, 2), nn.BatchNorm1d(16), nn.GELU())
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)

    def forward(self, x, total):
        y = self.layer(self.stem(x).transpose(1, 2))
        total += y.sum((0, 1))
        return y.mean(1), y.argmax(-1)


def test_an_exported_program(tmp_path):
    model, dynamic = Network().eval(), torch.export.Dim.DYNAMIC
    exported = torch.export.export(
        model, (torch.randn(4, 3, 21), torch.zeros(16)), dynamic_shapes=({0: dynamic, 2: dynamic}, None)
    )
    tx.compile(exported).save(tmp_path / "network.txm")
    module = tx.compile(tmp_path / "network.txm")
    for shape in [(1, 3, 30), (6, 3, 11)]:
        x, total, expected_total = torch.randn(shape), np.zeros(16, np.float32), torch.zeros(16)
        results = module.run({"x": x.numpy(), "total": total})
        with torch.no_grad():
            expected = *model(x, expected_total), expected_total
        assert_all_close([*map(torch.from_numpy, (results["out0"], results["out1"], total))], expected, 1e-4)
    assert tx.compile(exported, "reference").inputs["total"] == "inout f32[16]"


class Lacking(nn.Module):
    def forward(self, x):
        return torch.special.i0(x) + torch.erfinv(x)


def test_an_exported_program_with_unknown_operators():
    with pytest.raises(NotImplementedError, match=r"no formula for aten\.\w*i0.*aten\.erfinv"):
        tx.compile(torch.export.export(Lacking(), (torch.rand(3),)))
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        tx.compile(Lacking())
