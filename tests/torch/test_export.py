"""Plain modules, against torch."""

import copy
import gc

import numpy as np
import onnx
import pytest

import arena
from tests.torch.conftest import assert_close, bound, run

pytestmark = pytest.mark.ci


def make_net(torch, seed):
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(96, 64)
            self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(64, 64, 3, padding=1))
            self.norm = nn.BatchNorm1d(64)
            self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
            self.again = self.blocks[0]
            self.gain = nn.Parameter(torch.rand(()))
            self.dropout = nn.Dropout()
            self.out = nn.Linear(64, 96, bias=False)
            self.out.weight = self.table.weight
            self.unused = nn.Linear(2, 2)
            self.register_buffer("ramp", torch.linspace(0, 1, 64, device="cpu"), persistent=False)
            nn.init.uniform_(self.norm.running_mean), nn.init.uniform_(self.norm.running_var, 1, 2)

        def forward(self, tokens):
            x = self.norm(self.conv(self.table(tokens).mT)).mT + self.ramp
            for block in (*self.blocks, self.again):
                x = self.dropout(block(x).tanh()) * self.gain
            return self.out(x)

    torch.manual_seed(seed)
    return Net()


@pytest.fixture(scope="module")
def exported(torch, tmp_path_factory):
    """A graph from the meta device, a module with values, and its checkpoint."""
    from safetensors.torch import save_model

    folder = tmp_path_factory.mktemp("net")
    with torch.device("meta"):
        empty, example = make_net(torch, 0), torch.zeros(2, 5, dtype=torch.int64)
    before = dict(empty.named_parameters())
    arena.torch.export(empty, (example,), folder / "net.onnx", dynamic_shapes=[{0: "n", 1: "t"}])
    assert empty.training and empty.out.weight is empty.table.weight
    assert all(tensor is before[name] for name, tensor in empty.named_parameters())
    net = make_net(torch, 1).eval()
    save_model(net, folder / "net.safetensors")
    return folder / "net.onnx", net, folder / "net.safetensors"


@pytest.fixture
def tokens(torch):
    return torch.arange(21).reshape(3, 7)


def test_the_graph_is_valid_and_holds_only_what_no_checkpoint_has(exported):
    onnx.checker.check_model(exported[0], full_check=True)
    assert [tensor.name for tensor in onnx.load(exported[0]).graph.initializer] == ["ramp"]
    assert __file__.encode() not in exported[0].read_bytes()


def test_a_bound_model_is_saved_like_any_other(ctx, exported, tokens, tmp_path):
    import onnxruntime

    graph, net, checkpoint = exported
    model = arena.onnx.load(ctx, graph)
    arena.onnx.bind(model, checkpoint)
    arena.onnx.save(model, tmp_path / "whole.onnx")
    assert_close(run(onnxruntime.InferenceSession(tmp_path / "whole.onnx"), tokens)[0], net(tokens))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"kernels": "arena"}, 1e-4),
        ({"kernels": "onnxruntime"}, 1e-4),
        ({"dims": {"n": 3, "t": 7}, "target": "iree"}, 1e-4),
        ({"bits": 8, "samples": [{"tokens": np.arange(96).reshape(8, 12)}]}, 0.05),
    ],
    ids=["arena", "onnxruntime", "iree", "bits"],
)
def test_the_loaders_options_work_on_top(exported, tokens, tmp_path, options, tolerance):
    graph, net, checkpoint = exported
    variant = arena.jit.Loader(tmp_path).compile(graph, weights=checkpoint, **options)
    (found,) = variant.session().run(None, {"tokens": tokens.numpy()})
    assert_close(found, net(tokens), tolerance)


def test_attention_under_a_learned_bias_exports(ctx, torch, tmp_path):
    from safetensors.torch import save_model

    class Biased(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.randn(1, 2, 3, 3))

        def forward(self, x):
            heads = x.view(1, 3, 2, 4).transpose(1, 2)
            y = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, self.bias)
            return y.transpose(1, 2).contiguous().reshape(1, 3, 8)

    x, net = torch.randn(1, 3, 8), Biased()
    arena.torch.export(Biased(), (x,), tmp_path / "net.onnx")
    save_model(net, tmp_path / "net.safetensors")
    assert_close(run(bound(ctx, tmp_path / "net.onnx", tmp_path), x)[0], net(x))


def test_a_weight_may_be_named_like_an_operator(ctx, torch, tmp_path):
    from safetensors.torch import save_model

    class Centred(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.randn(4))
            self.add = torch.nn.Parameter(torch.randn(4))

        def forward(self, x):
            return (x.mean(0) + self.add) * self.mean

    x, net, graph = torch.randn(3, 4), Centred(), tmp_path / "net.onnx"
    arena.torch.export(Centred(), (x,), graph)
    save_model(net, tmp_path / "net.safetensors")
    assert_close(run(bound(ctx, graph, tmp_path), x)[0], net(x))
    with pytest.raises(ValueError, match="'mean' would name both"):
        arena.torch.export(net, (x,), graph, output_names=["mean"])


@pytest.mark.parametrize("library", ["mixin", "timm"])
def test_another_librarys_configuration_is_compared(ctx, torch, tmp_path, library):
    from huggingface_hub import PyTorchModelHubMixin

    class Leaky(torch.nn.Linear, PyTorchModelHubMixin):
        def __init__(self, architecture, dropout=0.1):
            super().__init__(4, 4)
            self.slope = {"steep": 0.5, "flat": 0.1}[architecture]

        def forward(self, x):
            return torch.nn.functional.leaky_relu(super().forward(x), self.slope)

    x, net, graph = torch.randn(3, 4), Leaky("steep", dropout=0.3), tmp_path / "net.onnx"
    empty = Leaky("steep")
    if library == "timm":
        empty._hub_mixin_config, empty.pretrained_cfg = None, {"architecture": "steep"}
    arena.torch.export(empty, (x,), graph)
    net.save_pretrained(tmp_path / "same"), Leaky("flat").save_pretrained(tmp_path / "other")
    assert_close(run(bound(ctx, graph, tmp_path / "same"), x)[0], net(x))
    with pytest.raises(arena.FormatError, match='architecture is "flat"'):
        bound(ctx, graph, tmp_path / "other")


def test_a_weight_larger_than_memory_exports(torch, tmp_path):
    layer = torch.nn.Linear(2**20, 2**20, device="meta")
    arena.torch.export(layer, (torch.zeros(1, 2**20),), tmp_path / "huge.onnx")
    inputs = onnx.load(tmp_path / "huge.onnx").graph.input
    assert [value.name for value in inputs] == ["input", "weight", "bias"]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("empty buffer", "no checkpoint has 'extra'"),
        ("empty attribute", "no checkpoint has 'extra'"),
        ("view", "'extra' would keep today's weights"),
        ("computed", "'extra' would keep today's weights"),
        ("cached", "'extra' would keep today's weights"),
        ("made by eval", r"eval\(\) computes with its weights"),
    ],
)
def test_what_a_checkpoint_could_not_set_is_refused(torch, tmp_path, kind, message):
    class Shifted(torch.nn.Linear):
        def forward(self, x):
            return (x @ self.weight if kind == "cached" else super().forward(x)) + self.extra

        def train(self, mode=True):
            if kind == "made by eval":
                self.extra = self.bias.detach() * 2
            return super().train(mode)

    layer = Shifted(4, 4)
    if kind == "empty buffer":
        layer.register_buffer("extra", torch.ones(4, device="meta"), persistent=False)
    elif kind == "empty attribute":
        layer.extra = torch.ones(4, device="meta")
    elif kind == "cached":
        layer.extra = layer.bias.detach() * 2
    elif kind != "made by eval":
        layer.extra = layer.weight.data[0] if kind == "view" else layer.bias * 2
    with pytest.raises(ValueError, match=message):
        arena.torch.export(layer, (torch.ones(1, 4),), tmp_path / "net.onnx")
    assert not [*tmp_path.iterdir()]


def test_a_parameter_over_a_stored_blob_shares_its_pages_and_holds_its_entry(torch, tmp_path):
    layer, store = torch.nn.Linear(512, 512, bias=False), arena.Store(tmp_path)
    other = copy.deepcopy(layer).to("meta")
    with arena.Context() as ctx:
        store.save("layer", {"weight": ctx.put(layer.weight.detach().numpy())})
        blobs = store.load(ctx, "layer")
        state = {name: torch.from_dlpack(blob, copy=False) for name, blob in blobs.items()}
        other.load_state_dict(state, assign=True)
    store.remove("layer")
    del blobs, state
    assert store.gc().freed_bytes == 0
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if str(tmp_path) in line]
    assert any(int(a, 16) <= other.weight.data_ptr() < int(b, 16) for a, b in ranges)
    assert torch.equal(other.weight, layer.weight)
    del other
    gc.collect()
    assert store.gc().freed_bytes >= layer.weight.nbytes
