"""One session serves any adapter. The oracle is NumPy here, and PEFT in `tests.onnx.adapters`."""

import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import helper

import arena
from arena.jit import Loader, bundle, open_bundle
from arena.store import Store
from tests.core.support import mappings, run_python
from tests.jit.support import weight_files
from tests.onnx.adapters.oracle import distance
from tests.onnx.builders import FLOAT, model_of, tensor, weights, write
from tests.onnx.transforms.support import write_adapter

SIDE = 96
W = {name: weights(seed, (SIDE, SIDE)) for seed, name in enumerate(["q", "v", "head"])}
BIAS = weights(3, (SIDE,))
X = {"x": weights(4, (3, SIDE))}
Q, BOTH = {"q": (SIDE, SIDE)}, {"q": (SIDE, SIDE), "v": (SIDE, SIDE)}


@pytest.fixture
def model(tmp_path):
    nodes = [
        helper.make_node("Gemm", ["x", "q.weight", "q.bias"], ["a"], "/q/Gemm", transB=1),
        helper.make_node("MatMul", ["a", "onnx::MatMul_1"], ["b"], "/v/MatMul"),
        helper.make_node("Gemm", ["b", "head.weight"], ["y"], "/head/Gemm", transB=1),
    ]
    tensors = {"q.weight": W["q"], "q.bias": BIAS, "onnx::MatMul_1": W["v"].T}
    tensors["head.weight"] = W["head"]
    ends = ([helper.make_tensor_value_info(name, FLOAT, ["batch", SIDE])] for name in "xy")
    proto = model_of(nodes, [tensor(*each) for each in tensors.items()], *ends)
    return write(proto, tmp_path / "model.onnx")


@pytest.fixture
def lora(tmp_path):
    write_adapter(tmp_path / "lora", BOTH)
    return tmp_path / "lora"


def computed(deltas=(), bias=BIAS, **replaced):
    q, v, head = (replaced.get(name, w) + dict(deltas).get(name, 0) for name, w in W.items())
    return (X["x"] @ q.T + bias) @ v.T @ head.T


def dora(folder, seed=0):
    """Gives the weight that `q` then has."""
    magnitude = 1 + weights(seed, (SIDE,))
    delta = write_adapter(folder, Q, extra={"q.lora_magnitude_vector": magnitude}, use_dora=True)
    adapted = W["q"] + delta["q"]
    return adapted * (magnitude / np.linalg.norm(adapted, axis=1))[:, None]


@pytest.mark.parametrize("bits, tolerance", [(None, 1e-5), (8, 0.02), (4, 0.2)])
def test_one_session_serves_the_base_and_any_adapter(loader, model, lora, kernels, bits, tolerance):
    variant = loader.compile(model, adapters=[lora], bits=bits, kernels=kernels)
    other, bias = lora.with_name("other"), weights(9, (SIDE,))
    deltas = write_adapter(other, Q, r=7, lora_alpha=14, extra={"q.base_layer.bias": bias})
    runs = [
        (variant.adapter(other, scale=0.25), computed({"q": deltas["q"] / 2}, bias)),
        (variant.adapter(lora), computed(write_adapter(lora, BOTH))),
        (None, computed()),
    ]
    q = dora(other)
    runs.append((variant.adapter(other), computed(q=q)))
    portable = variant.path.with_name(variant._files.note["portable"] or variant.path.name)
    for session in variant.session(), onnxruntime.InferenceSession(portable):
        assert [each.name for each in session.get_inputs()] == ["x"]
        for options, expected in runs:
            assert distance(session.run(None, X, options)[0], expected) < tolerance
            assert options is None or distance(computed(), expected) > 0.3


@pytest.mark.parametrize("bits, tolerance", [(None, 0.005), (8, 0.02)])
def test_dora_reads_back_a_float16_weight(loader, tmp_path, lora, kernels, bits, tolerance):
    half = onnx.TensorProto.FLOAT16
    ends = ([helper.make_tensor_value_info(name, half, ["batch", SIDE])] for name in "xy")
    nodes = [helper.make_node("Gemm", ["x", "q.weight"], ["y"], "/q/Gemm", transB=1)]
    proto = model_of(nodes, [tensor("q.weight", W["q"].astype("f2"))], *ends)
    path, q = write(proto, tmp_path / "half.onnx"), dora(lora)
    variant = loader.compile(path, adapters=[lora], bits=bits, kernels=kernels)
    (found,) = variant.session().run(None, {"x": X["x"].astype("f2")}, variant.adapter(lora))
    assert distance(found, X["x"] @ q.T) < tolerance


def test_options_serve_only_the_sessions_that_they_fit(loader, model, lora, tmp_path):
    floats, small = (loader.compile(model, adapters=[lora], bits=bits) for bits in (None, 4))
    session, expected = floats.session(), computed(write_adapter(lora, BOTH))
    assert distance(session.run(None, X, small.adapter(lora))[0], expected) < 1e-5

    q = dora(tmp_path / "q")  # Its scales depend on the weights.
    again = loader.compile(model, adapters=[lora]).adapter(tmp_path / "q")
    assert distance(session.run(None, X, again)[0], computed(q=q)) < 1e-5
    for other in small, loader.compile(model, adapters=[tmp_path / "q"]):
        with pytest.raises(ValueError, match="another variant"):
            session.run(None, X, other.adapter(tmp_path / "q"))


def test_a_root_ignores_the_other_half_but_not_another_model(loader, model, lora, tmp_path):
    write_adapter(lora, {f"{half}.q": Q["q"] for half in ("encoder", "decoder")})
    variant = loader.compile(model, adapters=[lora], adapter_root="encoder")
    write_adapter(lora, {"decoder.v": Q["q"]})
    assert distance(variant.session().run(None, X, variant.adapter(lora))[0], computed()) < 1e-5
    write_adapter(lora, {"model.encoder.q": Q["q"]})
    with pytest.raises(ValueError, match="no module lies under the root 'encoder'"):
        variant.adapter(lora)


def test_threads_each_get_their_own_adapter(loader, model, lora, tmp_path, kernels):
    variant = loader.compile(model, adapters=[lora], dims={"batch": 3}, kernels=kernels)
    session = variant.session()

    def serve(rank):
        folder = tmp_path / str(rank)
        expected = computed(write_adapter(folder, BOTH, r=rank, lora_alpha=rank, seed=rank))
        options = variant.adapter(folder)
        return max(distance(session.run(None, X, options)[0], expected) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(serve, range(1, 5))) < 1e-5


@pytest.mark.parametrize("bits", [None, 4])
def test_slots_store_no_matrix_again(loader, model, lora, kernels, bits):
    write_adapter(lora, BOTH, extra={"head.weight": W["q"]}, modules_to_save=["head"])
    plain = loader.compile(model, bits=bits, kernels=kernels)
    slotted = loader.compile(model, bits=bits, kernels=kernels, adapters=[lora])
    assert weight_files(plain) == weight_files(slotted) != set()


def test_a_layer_in_the_branches_of_an_if_has_one_slot(loader, tmp_path, lora, kernels):
    x, y = (helper.make_tensor_value_info(name, FLOAT, [3, SIDE]) for name in "xy")

    def branch(name, activation):
        nodes = [helper.make_node(activation, ["x"], [f"{name}_x"])]
        nodes.append(
            helper.make_node("Gemm", [f"{name}_x", "q.weight"], [name], "/q/Gemm", transB=1)
        )
        return helper.make_graph(
            nodes, name, [], [helper.make_tensor_value_info(name, FLOAT, None)]
        )

    branches = {"then_branch": branch("a", "Abs"), "else_branch": branch("b", "Neg")}
    flag = helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, [])
    nodes = [helper.make_node("If", ["flag"], ["y"], **branches)]
    path = write(
        model_of(nodes, [tensor("q.weight", W["q"])], [x, flag], [y]), tmp_path / "if.onnx"
    )
    q = dora(lora)
    variant = loader.compile(path, adapters=[lora], kernels=kernels)
    merged = loader.compile(path, adapter=lora, kernels=kernels).session()
    for taken, given in (True, abs(X["x"])), (False, -X["x"]):
        feeds = X | {"flag": np.array(taken)}
        assert (
            distance(variant.session().run(None, feeds, variant.adapter(lora))[0], given @ q.T)
            < 1e-5
        )
        assert distance(merged.run(None, feeds)[0], given @ q.T) < 1e-5


def test_calibration_and_the_report_see_the_base_model(loader, model, lora):
    plain = loader.compile(model, bits=4, samples=[X])
    slotted = loader.compile(model, bits=4, samples=[X], adapters=[lora])
    assert slotted.report.error == pytest.approx(plain.report.error, rel=0.2)
    assert slotted.report.left == plain.report.left


def test_dora_on_a_layer_that_was_folded_away_says_to_merge(loader, model, lora):
    variant = loader.compile(model, adapters=[lora], values=X)
    expected = computed(write_adapter(lora, BOTH))
    assert distance(variant.session().run(None, {}, variant.adapter(lora))[0], expected) < 1e-5
    dora(lora)
    with pytest.raises(ValueError, match=r"folded away.*Merge"):
        variant.adapter(lora)


def test_the_key_covers_the_modules_and_not_the_values(loader, model, lora, tmp_path):
    assert not loader.compile(model, adapters=[lora]).cached
    write_adapter(tmp_path / "v", {"v": (SIDE, SIDE)}, r=2, seed=1)
    dora(tmp_path / "q")
    assert loader.compile(model, adapters=[tmp_path / "v", tmp_path / "q"]).cached
    assert not loader.compile(model, adapters=[tmp_path / "v"]).cached


def test_a_saved_head_replaces_the_bases_for_its_runs_alone(loader, model, lora, kernels):
    head = weights(7, (SIDE, SIDE))
    deltas = write_adapter(lora, Q, extra={"head.weight": head}, modules_to_save=["head"])
    variant = loader.compile(model, adapters=[lora], kernels=kernels)
    session = variant.session()
    assert (
        distance(session.run(None, X, variant.adapter(lora))[0], computed(deltas, head=head)) < 1e-5
    )
    assert distance(session.run(None, X)[0], computed()) < 1e-5


@pytest.mark.parametrize(
    "shapes, options, error, cause",
    [
        ({"head": (SIDE, SIDE)}, {}, ValueError, r"no slot for 'head'.*other'.*adapters=\["),
        (Q, {"extra": {"v.weight": W["q"]}}, ValueError, "no slot for 'v.weight'"),
        ({"q": (SIDE, 8)}, {}, ValueError, r"'q' is \[96, 8\], and the model's is \[96, 96\]"),
        (Q, {"extra": {"q.bias": np.full(SIDE, np.nan)}}, arena.FormatError, "NaN"),
    ],
)
def test_an_adapter_that_cannot_be_served_says_why(
    loader, model, lora, shapes, options, error, cause
):
    variant = loader.compile(model, adapters=[lora])
    write_adapter(lora.with_name("other"), shapes, **options)
    with pytest.raises(error, match=cause):
        variant.adapter(lora.with_name("other"))


def test_what_is_no_adapter_or_has_no_slots_says_so(loader, model, lora):
    with pytest.raises(ValueError, match=r"no slot.*adapters=\["):
        loader.compile(model).adapter(lora)
    variant = loader.compile(model, adapters=[lora])
    with pytest.raises(FileNotFoundError, match="a folder that PEFT saved"):
        variant.adapter(lora / "missing")
    with pytest.raises(ValueError, match="finite"):
        variant.adapter(lora, scale=float("nan"))
    with pytest.raises(arena.FormatError, match="infinity in float32"):
        variant.adapter(lora, scale=1e300)


def test_a_binding_takes_the_adapters_inputs_and_refuses_its_options(loader, model, lora):
    variant = loader.compile(model, adapters=[lora])
    session, options = variant.session(), variant.adapter(lora)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X["x"])
    binding.bind_output("y")
    with pytest.raises(ValueError, match="ignores an adapter"):
        session.run_with_iobinding(binding, options)
    inputs = options.inputs()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    session.run_with_iobinding(binding)
    assert_allclose(binding.copy_outputs_to_cpu()[0], session.run(None, X, options)[0])


def adapter_files(store):
    return set(store.folder.rglob("*.lora"))


def test_an_adapter_is_mapped_from_the_store_and_held_while_it_lives(loader, model, lora):
    variant = loader.compile(model, adapters=[lora])
    options, again = variant.adapter(lora), pickle.loads(pickle.dumps(variant)).adapter(lora)
    (file,) = adapter_files(loader.store)
    assert Path("/proc/self/maps").read_text().count(str(file)) == 2
    del again
    loader.store.gc()
    assert file.exists()
    del options
    loader.store.gc()
    assert not file.exists()


def test_a_cut_file_is_refused_in_the_folder_and_made_again_in_the_store(loader, model, lora):
    variant = loader.compile(model, adapters=[lora])
    variant.adapter(lora)
    (stored,) = adapter_files(loader.store)
    stored.chmod(0o600)
    os.truncate(stored, 1000)  # As after a power cut: these files are not synced.
    (found,) = variant.session().run(None, X, variant.adapter(lora))
    assert distance(found, computed(write_adapter(lora, BOTH))) < 1e-5
    os.truncate(lora / "adapter_model.safetensors", 1000)
    with pytest.raises(arena.FormatError, match=r"adapter_model\.safetensors.*truncated"):
        variant.adapter(lora)


def test_adapters_that_come_and_go_leave_nothing_behind(model, lora, tmp_path):
    with Loader(Store(tmp_path / "small", limit="512KiB")) as loader:
        variant = loader.compile(model, adapters=[lora])
    write_adapter(lora, BOTH, r=32)
    counts = []
    for scales in range(5), range(5, 25):
        for scale in scales:
            variant.adapter(lora, scale)
        gc.collect()
        counts.append(np.array([len(os.listdir("/proc/self/fd")), mappings()]))
    assert (counts[1] - counts[0] <= [0, 5]).all()
    assert 0 < len(adapter_files(loader.store)) <= 10


def test_an_adapter_that_the_store_has_no_room_for_still_runs(model, lora, tmp_path):
    with Loader(Store(tmp_path / "small", limit="512KiB")) as loader:
        variant = loader.compile(model, adapters=[lora])
    expected = computed(write_adapter(lora, BOTH, r=400, lora_alpha=400))
    assert distance(variant.session().run(None, X, variant.adapter(lora))[0], expected) < 1e-5
    assert not adapter_files(loader.store)


def test_a_named_variant_takes_dora_with_no_source_and_no_onnx(loader, model, lora, kernels):
    loader.compile(model, adapters=[lora], name="net", kernels=kernels)
    model.unlink()
    np.savez(lora / "run.npz", y=computed(q=dora(lora)), **X)
    result = run_python(f"""
sys.modules["onnx"] = None
import arena.jit, numpy as np
variant, run = arena.jit.Loader({str(loader.store.folder)!r}).open("net"), np.load("{lora}/run.npz")
(y,) = variant.session().run(None, {{"x": run["x"]}}, variant.adapter("{lora}"))
np.testing.assert_allclose(y, run["y"], atol=1e-4)
""")
    assert result.returncode == 0, result.stderr


def test_dora_reads_a_bundle_of_links_as_in_the_hubs_cache(loader, model, lora, tmp_path, kernels):
    q, folder = dora(lora), tmp_path / "device"
    bundle({"net": loader.compile(model, adapters=[lora], kernels=kernels)}, folder)
    for file in [*folder.iterdir()]:
        file.symlink_to(file.rename(tmp_path / f"{file.name}.blob"))
    variant = open_bundle(folder)["net"]
    assert distance(variant.session().run(None, X, variant.adapter(lora))[0], computed(q=q)) < 1e-5


def test_dora_never_reads_the_weights_that_replaced_a_bundles(loader, model, lora, tmp_path):
    dora(lora)
    bundle({"net": loader.compile(model, adapters=[lora])}, tmp_path / "device")
    old = open_bundle(tmp_path / "device")["net"]
    bundle({"net": loader.compile(model, adapters=[lora], bits=4)}, tmp_path / "device")
    with pytest.raises(arena.FormatError, match="was replaced"):
        old.adapter(lora)


def test_a_saved_adapter_is_one_for_plain_onnxruntime(loader, model, lora, tmp_path):
    variant = loader.compile(model, adapters=[lora], kernels="onnxruntime")
    variant.save_adapter(lora, tmp_path / "a.onnx_adapter", scale=2)
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(tmp_path / "a.onnx_adapter"))
    options.add_active_adapter(adapter)
    deltas = {name: 2 * delta for name, delta in write_adapter(lora, BOTH).items()}
    (found,) = onnxruntime.InferenceSession(variant.path).run(None, X, options)
    assert distance(found, computed(deltas)) < 1e-5


@pytest.mark.parametrize("is_dora", [False, True])
def test_q_and_v_are_found_in_a_joined_matrix(loader, tmp_path, lora, kernels, is_dora):
    """As onnxruntime-genai's builder writes it: four heads of queries, and two of keys."""
    scope, width = "/model/layers.0/attn", 16
    joined = weights(0, (8 * width, SIDE))
    nodes = [
        helper.make_node("MatMul", ["x", "w.MatMul.weight"], ["y"], f"{scope}/qkv_proj/MatMul"),
        helper.make_node(
            "GroupQueryAttention",
            ["qkv", "", "", "", "", "lengths", "total"],
            ["z", "keys", "values"],
            f"{scope}/GroupQueryAttention",
            domain="com.microsoft",
            num_heads=4,
            kv_num_heads=2,
        ),
    ]
    nodes.insert(1, helper.make_node("Unsqueeze", ["y", "zero"], ["qkv"]))
    lengths = {"zero": np.array([0]), "lengths": np.array([2], "i4"), "total": np.array(3, "i4")}
    tensors = [tensor(*each) for each in {"w.MatMul.weight": joined.T, **lengths}.items()]
    y, z = (helper.make_tensor_value_info(name, FLOAT, None) for name in "yz")
    proto = model_of(nodes, tensors, [helper.make_tensor_value_info("x", FLOAT, [3, SIDE])], [y, z])
    proto.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(proto, path := tmp_path / "fused.onnx")

    spans = {"q_proj": slice(0, 4 * width), "v_proj": slice(6 * width, None)}
    spans = {f"model.layers.0.self_attn.{name}": span for name, span in spans.items()}
    shapes = {
        name: (*joined[spans[name]].shape, rank) for name, rank in zip(spans, (4, 2), strict=True)
    }
    extra = {f"{name}.lora_magnitude_vector": np.ones(shapes[name][0], "f4") for name in spans}
    settings = {"extra": extra, "use_dora": True} if is_dora else {}
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"v_proj": 2}}
    adapted = joined.copy()
    for name, delta in write_adapter(lora, shapes, **patterns, **settings).items():
        rows = joined[spans[name]] + delta
        adapted[spans[name]] = rows / np.linalg.norm(rows, axis=1, keepdims=True) ** is_dora

    variant = loader.compile(path, adapters=[lora], kernels=kernels)
    merged = loader.compile(path, adapter=lora, kernels=kernels).session()
    for found in variant.session().run(["y"], X, variant.adapter(lora)), merged.run(["y"], X):
        assert distance(found[0], X["x"] @ adapted.T) < 1e-5
    assert distance(variant.session().run(["y"], X)[0], X["x"] @ joined.T) < 1e-5
