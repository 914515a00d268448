import errno
import itertools
import os
import resource
import signal
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest

import arena
from arena._host.files import protect_inputs, replacing, write_pieces


@pytest.fixture(params=["unnamed", "named"])
def folder(request, tmp_path, monkeypatch):
    """A folder with the files `a` and `b`, on a file system with or without O_TMPFILE."""
    if request.param == "named":
        # What an old kernel makes of it.
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY, raising=False)
    for name in OLD:
        (tmp_path / name).write_bytes(OLD[name])
    return tmp_path


OLD = {"a": b"old a", "b": b"old b"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def replace_with_new(*paths):
    with replacing(*paths) as files:
        for file in files:
            file.write(b"new")


def test_the_old_files_stay_until_the_block_ends(folder):
    with replacing(folder / "a", str(folder / "c")) as (a, c):
        a.write(b"new a")
        c.write(b"new c")
        a.flush()
        assert (folder / "a").read_bytes() == b"old a"
        assert not (folder / "c").exists()
    assert contents(folder) == {"a": b"new a", "b": b"old b", "c": b"new c"}


def test_an_interrupt_leaves_the_folder_as_it_was(folder):
    with pytest.raises(KeyboardInterrupt), replacing(folder / "a", folder / "c") as (a, _):
        a.write(b"new")
        raise KeyboardInterrupt
    assert contents(folder) == OLD


@pytest.mark.parametrize("victim", ["a", "c", "b"])
def test_a_failed_rename_undoes_those_before_it(folder, monkeypatch, victim):
    def replace(source, target):
        if os.path.basename(target) == victim:
            raise OSError(errno.EIO, "Input/output error", source)
        os.rename(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError) as caught:
        replace_with_new(folder / "a", folder / "c", folder / "b")
    assert caught.value.filename == str(folder / victim)
    assert contents(folder) == OLD


def test_running_out_of_room_names_the_file_and_keeps_the_old_one(ctx, folder):
    blobs = [ctx.put(np.full(1 << 20, value, np.uint8)) for value in range(4)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, limits[1]))
    try:
        with pytest.raises(OSError) as caught, replacing(folder / "a") as (file,):
            write_pieces(file, blobs)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(folder / "a"))
    assert contents(folder) == OLD


def test_a_killed_process_leaves_nothing_behind(tmp_path):
    script = """if True:
        import os, signal, sys
        from arena._host.files import replacing
        with replacing(sys.argv[1]) as (file,):
            file.write(bytes(100_000))
            os.kill(os.getpid(), signal.SIGKILL)
    """
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "a"])
    assert result.returncode == -signal.SIGKILL
    assert contents(tmp_path) == {}


@pytest.mark.ci
@pytest.mark.parametrize("call", ["fsync", "link", "replace", "unlink"])
def test_the_next_writer_clears_what_a_kill_at_any_step_left(folder, call):
    def dies_at(step):
        if not (pid := os.fork()):
            steps, real = itertools.count(), getattr(os, call)
            setattr(os, call, lambda *a, **k: os._exit(9) if next(steps) == step else real(*a, **k))
            try:
                replace_with_new(folder / "a", folder / "b")
            finally:
                os._exit(0)
        return os.waitpid(pid, 0)[1]

    for step in itertools.takewhile(dies_at, itertools.count()):
        assert all((folder / name).read_bytes() in (OLD[name], b"new") for name in OLD), step
        replace_with_new(folder / "c")
        assert sorted(os.listdir(folder)) == ["a", "b", "c"]
    assert (folder / "b").read_bytes() == b"new"


def test_a_live_writers_hidden_files_and_the_users_own_stay(folder, monkeypatch):
    def replace(source, target):
        if target != str(folder / "c"):
            replace_with_new(folder / "c")
        os.rename(source, target)

    (folder / ".arena-notes.tmp").write_bytes(b"new")
    monkeypatch.setattr(os, "replace", replace)
    replace_with_new(folder / "a", folder / "b")
    assert contents(folder) == dict.fromkeys(["a", "b", "c", ".arena-notes.tmp"], b"new")


@pytest.mark.parametrize("names", ["a", "ab", "ca", "ac", "cd"])
def test_new_files_are_synced_before_they_are_named_and_named_in_order(folder, monkeypatch, names):
    events = []
    monkeypatch.setattr(os, "fsync", lambda file: events.append(os.fstat(file).st_ino))
    monkeypatch.setattr(os, "replace", lambda *paths: (os.rename(*paths), events.append("rename")))
    replace_with_new(*(folder / name for name in names))
    syncs = [(folder / name).stat().st_ino for name in names]
    durably = syncs + ["rename", folder.stat().st_ino] * len(names)
    assert events == durably


def test_a_sync_that_fails_keeps_the_old_file(folder, monkeypatch):
    def fail(file):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError) as caught:
        replace_with_new(folder / "a")
    assert (caught.value.filename, contents(folder)) == (str(folder / "a"), OLD)


def test_an_input_is_protected_under_any_spelling_and_along_its_links(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("blobs", "snapshot"):
        os.mkdir(name)
    (tmp_path / "blobs/123").touch()
    links = {"snapshot/data": "../middle", "middle": "blobs/123", "alias": "snapshot"}
    for link, end in (links | {"bystander": "blobs/123", "loop": "loop"}).items():
        os.symlink(end, link)
    os.link("blobs/123", "backup")
    for target in [tmp_path / "snapshot/data", "alias/data", "middle", "alias/../blobs/123"]:
        with pytest.raises(ValueError, match="snapshot/data"):
            protect_inputs(["new", target], ["loop", "snapshot/data"])
    protect_inputs(["bystander", "backup", "new", "no/folder"], ["snapshot/data", "gone"])


def test_old_permissions_carry_over_also_to_a_companion_and_else_the_umask_holds(folder):
    (folder / "a").chmod(0o600)
    replace_with_new(folder / "c", folder / "a")
    replace_with_new(folder / "d")
    assert [mode_of(folder / name) for name in "acd"] == [0o600, 0o600, mode_of(folder / "b")]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("target", ["b", "c"])
@pytest.mark.parametrize(("source", "hidden"), [(0o600, 0o077), (0o640, 0o007), (0o444, 0)])
def test_an_output_is_no_more_readable_than_its_source(folder, target, source, hidden):
    usual = mode_of(folder / "b")
    (folder / "a").chmod(source)
    with replacing(folder / target, sources=[folder / "a", folder / "gone"]) as (file,):
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == usual & ~hidden
    assert mode_of(folder / target) == usual & ~hidden


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="only Linux has this call")
def test_the_owner_and_extended_attributes_carry_over(folder):
    owner = (4321, 4322) if os.geteuid() == 0 else (os.geteuid(), os.getgroups()[-1])
    os.chown(folder / "a", *owner)
    os.setxattr(folder / "a", "user.origin", b"hub")
    replace_with_new(folder / "c", folder / "a")
    assert {
        (status.st_uid, status.st_gid) for status in map(os.stat, [folder / "a", folder / "c"])
    } == {owner}
    assert os.getxattr(folder / "a", "user.origin") == b"hub"


def test_a_second_writer_of_the_same_files_waits_until_the_first_has_named_all(folder, monkeypatch):
    def write_other():
        with replacing(folder / "a", folder / "b") as files:
            for file in files:
                file.write(b"other")

    def replace(source, target):
        if target.endswith("b") and threading.current_thread() is not other:
            other.start()
            other.join(0.2)
        os.rename(source, target)

    other = threading.Thread(target=write_other)
    monkeypatch.setattr(os, "replace", replace)
    replace_with_new(folder / "a", folder / "b")
    other.join()
    assert contents(folder) == {"a": b"other", "b": b"other"}


def test_a_link_is_replaced_so_that_a_cache_behind_it_stays_whole(folder):
    (folder / "link").symlink_to("a")
    replace_with_new(folder / "link")
    assert contents(folder) == OLD | {"link": b"new"}


def test_the_longest_name_and_a_bare_one_work(folder, monkeypatch):
    monkeypatch.chdir(folder)
    replace_with_new("x" * 255)
    assert contents(folder) == OLD | {"x" * 255: b"new"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("pipe", "Is a pipe"), ("sub", "Is a folder"), ("no/file", "folder does not exist")],
)
def test_a_target_that_cannot_be_a_file_is_refused_before_any_work(folder, name, cause):
    os.mkfifo(folder / "pipe")
    (folder / "sub").mkdir()
    with pytest.raises(OSError, match=cause) as caught, replacing(folder / "a", folder / name):
        pytest.fail("the block ran")
    assert caught.value.filename == str(folder / name)
    assert sorted(os.listdir(folder)) == ["a", "b", "pipe", "sub"]


def test_a_link_to_an_open_descriptor_is_not_replaced(tmp_path):
    link = tmp_path / "stdout"
    with open(tmp_path / "redirected", "wb") as file:
        link.symlink_to(f"/proc/self/fd/{file.fileno()}")
        with pytest.raises(OSError, match="name a file"), replacing(link):
            pass
    assert link.is_symlink()


def test_pieces_land_in_order_between_the_files_other_writes(ctx, tmp_path):
    random = np.random.default_rng(0)
    pieces, expected = [], b""
    for rows in (0, 1, 700, 3, 900, 600, 1, 800):
        array = random.integers(256, size=(rows, 501), dtype=np.uint8)
        pieces += [b"between", ctx.put(array), ctx.put(array).T]
        expected += b"between" + array.tobytes() + array.T.tobytes()
    calls = []

    def progress(done, total):
        calls.append((done, total, threading.current_thread()))

    with replacing(tmp_path / "out") as (file,):
        file.write(b"head")
        assert write_pieces(file, iter(pieces), progress) == len(expected)
        file.write(b"tail")
    assert (tmp_path / "out").read_bytes() == b"head" + expected + b"tail"
    assert calls == sorted(calls)
    assert calls[-1][0] == len(expected)
    assert {call[1:] for call in calls} == {(len(expected), threading.current_thread())}


@pytest.mark.parametrize("place", range(4))
def test_a_failure_on_either_thread_is_raised_once_both_have_stopped(ctx, tmp_path, place):
    pieces = [ctx.put(np.full(1 << 20, value, np.uint8)) for value in range(3)]
    with ctx.speculate():
        pieces.insert(place, ctx.put(np.full(1 << 20, 9, np.uint8)))
    threads = threading.active_count()
    with pytest.raises(arena.StaleBlobError), replacing(tmp_path / "out") as (file,):
        write_pieces(file, pieces)
    assert threading.active_count() == threads
    assert contents(tmp_path) == {}
