"""Whatever people type for a model or an adapter either works, or says what to type."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

import arena
from arena._host.hub import locate_model
from arena.cli import main
from tests.core.support import run_python
from tests.jit.support import assert_runs_like, layers, write_adapter
from tests.onnx.builders import write

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def hub(tmp_path):
    """Serves `tmp_path/COMMIT` as the repository me/net, in the hub's protocol."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            path = unquote(self.path.partition("?")[0])
            _, kind, rest = path.removeprefix("/api/models").removeprefix("/me/net").split("/", 2)
            revision, _, name = rest.partition("/")
            commit = COMMITS.get(revision, revision)
            root, body = tmp_path / commit, None
            if kind == "tree":
                files = (str(p.relative_to(root)) for p in root.rglob("*") if p.is_file())
                listed = [{"type": "file", "path": p, "size": 1, "oid": "0"} for p in files]
                body = json.dumps(listed).encode()
            elif (root / name).is_file():
                body = (root / name).read_bytes()
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("X-Error-Code", "EntryNotFound" if body is None else "")
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", len(body or b""))
            self.end_headers()
            return body or b""

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.ci
def test_names_of_the_hub_bring_their_data_files_and_then_need_no_network(hub, tmp_path):
    for seed, commit in enumerate(COMMITS.values()):
        (folder := tmp_path / commit / "onnx").mkdir(parents=True)
        write(layers(seed=seed), folder / "model.onnx", "any name.bin")
        write_adapter(folder.with_name("lora"))
    (root := tmp_path / COMMITS["v1"]).joinpath("onnx").rename(root / "int4-v1.2")
    with arena.jit.Loader(tmp_path / "maker") as maker:
        arena.jit.bundle({"net": maker.compile(root / "int4-v1.2")}, root / "device")
    code = f"""
import pathlib, arena
from tests.jit.support import assert_runs_like, layers
loader = arena.jit.Loader({str(tmp_path / "store")!r})
names = "hf://me/net/onnx/model.onnx", pathlib.Path("hf://me/net@v1/int4-v1.2")
for seed, name in enumerate(names):
    assert_runs_like(loader.compile(name).session(), layers(seed=seed))
assert_runs_like(arena.jit.open_bundle("hf://me/net@v1/device")["net"].session(), layers(seed=1))
adapters = "hf://me/net/lora", {str(tmp_path / COMMITS["main"] / "lora")!r}
assert len({{loader.compile("hf://me/net", adapter=each).path for each in adapters}}) == 1
assert len(arena.onnx.constants(arena.onnx.load(arena.Context(), "hf://me/net/onnx/"))) == 3
try:
    loader.compile("hf://me/net/other.onnx")
except FileNotFoundError as error:
    print(error.strerror)
"""
    settings = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(tmp_path / "cache"), "NO_PROXY": "*"}
    for offline in "01":
        run = run_python(code, env=os.environ | settings | {"HF_HUB_OFFLINE": offline})
        assert run.stdout == "The hub has no such file\n", run.stderr


@pytest.mark.parametrize("inside", ["model.onnx", "onnx/Net.ONNX"])
def test_a_folder_with_one_model_stands_for_it(tmp_path, inside):
    (path := tmp_path / "repo" / inside).parent.mkdir(parents=True)
    write(layers(), path, "weights.bin")
    path.with_name("._model.onnx").write_text("What macOS leaves on a stick.")
    assert_runs_like(
        arena.jit.Loader(tmp_path / "s").compile(tmp_path / "repo").session(), layers()
    )
    for command in ["inspect"], ["plan", "--dim", "batch=1"], ["fold", "-o", tmp_path / "out.onnx"]:
        assert main([*map(str, command), str(tmp_path / "repo")]) == 0
    assert main(["export", str(tmp_path / "repo"), "-o", str(tmp_path / "w.safetensors")]) == 0


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["a.onnx", "onnx/b.onnx"], r"several ONNX models: a\.onnx, onnx/b\.onnx.*/a\.onnx$"),
        (["model.safetensors", "config.json"], r"checkpoint.*arena\.torch\.export"),
        (["adapter_config.json", "adapter_model.safetensors"], "PEFT adapter"),
        ([], r"no \.onnx file"),
    ],
)
def test_any_other_folder_says_what_it_is(tmp_path, files, words):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(arena.FormatError, match=words):
        locate_model(tmp_path)


def test_a_bare_name_of_the_hub_says_what_to_type(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"type hf://Qwen/Qwen2\.5-0\.5B"):
        locate_model("Qwen/Qwen2.5-0.5B")
    with pytest.raises(FileNotFoundError, match=r"type hf://me/net@v1/onnx/model\.onnx"):
        locate_model("me/net@v1/onnx/model.onnx")
    with pytest.raises(FileNotFoundError, match=r"type https://huggingface\.co/me/net"):
        locate_model("huggingface.co/me/net")
    with pytest.raises(ValueError, match=r"type hf://me/net@a%2Fb/model\.onnx"):
        locate_model("hf://me/net/model.onnx@a/b")
    assert locate_model("models/net.onnx").path == Path("models/net.onnx")


@pytest.mark.ci
def test_the_address_of_a_files_page_is_its_name():
    page = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/blob/main/onnx/model.onnx"
    found = locate_model(page).path
    assert found == locate_model("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx").path
    assert found.stat().st_size > 80 << 20
