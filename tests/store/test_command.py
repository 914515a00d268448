"""`arena store`."""

import json
import os
import re

import pytest

from arena.cli import main
from arena.store.entries import entries_of
from tests.store.support import SIZE, file_with, rewrite, weight


@pytest.fixture(autouse=True)
def contents(ctx, store):
    store.save("base", {"a": ctx.put(weight(0, 256)), "b": ctx.put(weight(1, 192))})
    store.save("\x1b[2Jtuned", {"a": ctx.put(weight(0, 256))})
    store.keep(ctx.put(weight(3)))
    ctx.gc(store.keep(ctx.put(weight(2, 128))))


def test_list_shows_what_takes_the_space_and_what_keeps_it(folder, capsys):
    assert main(["store", "list", str(folder), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["stored_bytes"], facts["collectable_bytes"]) == (10 * SIZE, SIZE)
    assert facts["names"][0] == {
        "name": "base",
        "entries": 2,
        "bytes": 7 * SIZE,
        "own_bytes": 3 * SIZE,
    }
    assert [(e["bytes"] // SIZE, e["names"], e["processes"]) for e in facts["entries"]] == [
        (4, ["\x1b[2Jtuned", "base"], []),
        (3, ["base"], []),
        (2, [], [os.getpid()]),
        (1, [], []),
    ]
    assert main(["store", "list", str(folder)]) == 0
    text = capsys.readouterr().out
    assert text.startswith("4 entries of 160.0 KiB; gc would free 16.0 KiB")
    assert f"process {os.getpid()}" in text and "nothing" in text and "\x1b" not in text


def test_list_shows_a_variant_by_its_model_and_options(store, folder, capsys):
    with entries_of(store).claim(b"key", hold := entries_of(store).hold(), ".onnx") as claim:
        claim.write(bytes(2048))
        entry = claim.publish({"label": {"model": "/m/\x1b.onnx", "options": {"bits": "4"}}})
    entries_of(store).set_name("chat", entry)
    hold.close()
    assert main(["store", "list", str(folder)]) == 0
    text = capsys.readouterr().out
    assert re.search(r"2.0 KiB  [-0-9]{10} ..:..  /m/.x1b.onnx  bits=4 \(named 'chat'\)", text)
    assert not re.search("[0-9a-f]{12}", text)
    assert main(["store", "list", str(folder), "--json"]) == 0
    (variant,) = json.loads(capsys.readouterr().out)["variants"]
    assert (variant["options"], variant["bytes"]) == ({"bits": "4"}, 2048)


def test_remove_takes_all_of_its_names_or_none(store, folder, capsys):
    assert main(["store", "remove", str(folder), "base", "typo"]) == 1
    assert "no name 'typo'" in capsys.readouterr().err and len(store.names()) == 2
    assert main(["store", "remove", str(folder), "base", "base", "\x1b[2Jtuned"]) == 0
    assert "\x1b" not in capsys.readouterr().out and store.names() == []


def test_gc_with_a_limit_keeps_the_last_used(ctx, store, folder):
    for number in (4, 5, 3):
        store.keep(ctx.put(weight(number)))
    ctx.gc([])
    for limit, left in [("1GiB", [3, 4, 5]), ("144 KiB", [3, 5]), ("0", [])]:
        assert main(["store", "gc", str(folder), "--limit", limit]) == 0
        assert [number for number in (3, 4, 5) if file_with(folder, weight(number))] == left
    assert store.stats().stored_bytes == 7 * SIZE


def test_gc_says_what_it_removed(folder, capsys):
    assert main(["store", "gc", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["freed_bytes"] == SIZE
    assert main(["store", "gc", str(folder)]) == 0
    assert capsys.readouterr().out == "Removed 0 entries of 0 B.\n"


def test_verify_fails_only_for_a_damaged_name(folder, capsys):
    rewrite(file_with(folder, weight(3)))
    assert main(["store", "verify", str(folder)]) == 0
    assert "dropped: 1 entry" in capsys.readouterr().out
    rewrite(file_with(folder, weight(1, 192)))
    assert main(["store", "verify", str(folder), "--json"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "'base'" in line and "tuned" not in line


@pytest.mark.parametrize("action", ["list", "gc", "verify"])
@pytest.mark.parametrize("name", ["typo", "empty", "."])
def test_no_action_makes_a_store(tmp_path, action, name, capsys):
    (tmp_path / "empty").mkdir()
    assert main(["store", action, str(tmp_path / name)]) == 1
    assert capsys.readouterr().err.startswith("error: ")
    assert (sorted(os.listdir(tmp_path)), os.listdir(tmp_path / "empty")) == (
        ["empty", "store"],
        [],
    )
