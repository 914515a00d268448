"""The SQLite index: which key gave which file, the order of use, and remembered digests.

It is only a cache. Names and holds lie outside it, and files carry their digests in their names.
So it is never synced, and is made anew from the folder when it is lost or damaged. A row that
could lead to wrong bytes carries a checksum. Every call needs the store's lock.
"""

import errno
import json
import os
import sqlite3
import stat
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from arena import FormatError
from arena._host import ownership
from arena.store._digests import FILE_NAME, digest_of_parts
from arena.store._seals import Seal

T = TypeVar("T")

_VERSION = 1
_SCHEMA = (
    "CREATE TABLE files (name TEXT PRIMARY KEY, size INTEGER, identity TEXT, used INTEGER)",
    "CREATE INDEX files_by_use ON files (used)",
    "CREATE TABLE keys (key BLOB PRIMARY KEY, file TEXT, record TEXT, checksum BLOB)",
    "CREATE INDEX keys_by_file ON keys (file)",
    "CREATE TABLE sources (path BLOB PRIMARY KEY, identity TEXT)",
    "CREATE INDEX sources_by_identity ON sources (identity)",
    "CREATE TABLE digests (identity TEXT, part TEXT, digest BLOB, checksum BLOB,"
    " PRIMARY KEY (identity, part)) WITHOUT ROWID",
    "CREATE TABLE total AS SELECT 0 AS bytes",
    "CREATE TRIGGER file_added AFTER INSERT ON files"
    " BEGIN UPDATE total SET bytes = bytes + new.size; END",
    "CREATE TRIGGER file_resized AFTER UPDATE OF size ON files"
    " BEGIN UPDATE total SET bytes = bytes + new.size - old.size; END",
    "CREATE TRIGGER file_removed AFTER DELETE ON files"
    " BEGIN UPDATE total SET bytes = bytes - old.size; DELETE FROM keys WHERE file = old.name; END",
    "CREATE TRIGGER source_removed AFTER DELETE ON sources"
    " WHEN NOT EXISTS (SELECT 1 FROM sources WHERE identity = old.identity)"
    " BEGIN DELETE FROM digests WHERE identity = old.identity; END",
    f"PRAGMA user_version = {_VERSION}",
)
_UPSERT_FILE = (
    "INSERT INTO files VALUES (?, ?, NULL, ?) ON CONFLICT (name) DO UPDATE SET size = excluded.size"
)
_HAS_LABEL = """instr(record, '"label"')"""
# What an index of the first release lacks. That release does not mind finding them.
_ADDITIONS = (
    f"CREATE INDEX IF NOT EXISTS keys_with_label ON keys (file) WHERE {_HAS_LABEL}",
    "CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, text TEXT, checksum BLOB)",
)
_MOST_ANSWERS = 20_000
# Each file keeps its newest key. Its others go once this many newer keys have come.
_SPARE_KEYS = 20_000
_FORGET_SPARE_KEYS = (
    "DELETE FROM keys WHERE rowid <= ?"
    " AND rowid < (SELECT max(rowid) FROM keys AS others WHERE others.file = keys.file)"
)
_BLOCK = 4096
_MOST_SOURCES = 10_000
_MOST_PARAMETERS = 900
# SQLite's errors that are the system's. Any other says that the index is damaged.
_ERRNO = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_READONLY: errno.EACCES,
    sqlite3.SQLITE_CANTOPEN: errno.EACCES,
    sqlite3.SQLITE_PERM: errno.EACCES,
    sqlite3.SQLITE_BUSY: errno.EBUSY,
}


class Record(NamedTuple):
    files: list[str]
    """An entry's own file, and then those that it refers to."""
    note: Any


class Index:
    def __init__(self, path: str, files: str, sizes_in: Callable[[str], Mapping[str, int]]) -> None:
        self._path, self._files = path, files
        self._sizes_on_disk = partial(sizes_in, files)
        self._connection: sqlite3.Connection | None = None
        self._opened_as: tuple[int, ...] = ()

    def __del__(self) -> None:
        self._disconnect()

    def stored_bytes(self) -> int:
        def read(db: sqlite3.Connection) -> int:
            total = (db.execute("SELECT bytes FROM total").fetchone() or [None])[0]
            _expect(isinstance(total, int) and total >= 0)
            return int(total)

        try:
            self.catch_up()
            return self._run(read)
        except OSError:
            return sum(self._sizes_on_disk().values())

    def open(self) -> None:
        """Raises `FormatError` for an index of a newer format."""
        with suppress(OSError):
            self._run(lambda db: db.execute("SELECT bytes FROM total").fetchall())

    def catch_up(self) -> None:
        """Count again if files came or went unnoted, as when a power cut took the last writes."""
        (noted,) = self._run(lambda db: db.execute("PRAGMA application_id").fetchone())
        if noted != self._date_of_files():
            self.reconcile(self._sizes_on_disk())

    def note_counted(self) -> None:
        """Note that all files are counted, in a word of the header that no release has used."""
        statement = f"PRAGMA application_id = {self._date_of_files()}"
        with suppress(OSError):
            self._run(lambda db: db.execute(statement))

    def _date_of_files(self) -> int:
        return zlib.crc32(b"%d" % os.stat(self._files).st_ctime_ns) >> 1

    def occupied_bytes(self) -> int:
        """With a block for each file, so that tiny entries do not pile up for ever."""
        size = self.stored_bytes()
        (count,) = self._run(lambda db: db.execute("SELECT count(*) FROM files").fetchone())
        return size + _BLOCK * int(count)

    def records(self, keys: Iterable[bytes]) -> dict[bytes, Record]:
        """The record of each key that is known."""
        return _records(self._select("* FROM keys WHERE key", keys))

    def labelled(self) -> list[Record]:
        """The records whose note may have a label."""
        query = f"SELECT * FROM keys WHERE {_HAS_LABEL}"
        try:
            return list(_records(self._run(lambda db: db.execute(query).fetchall())).values())
        except OSError:
            return []

    def seals(self, files: Iterable[str]) -> dict[str, Seal]:
        rows = self._select("name, identity FROM files WHERE name", files)
        return {file: seal for file, text in rows if (seal := Seal.parse(text))}

    def usage(self, files: Iterable[str]) -> dict[str, tuple[int, int]]:
        """For each file that is counted, its size and the time of its last use in nanoseconds."""
        rows = self._select("name, size, used FROM files WHERE name", files)
        return {file: (size, used) for file, size, used in rows if type(size) is type(used) is int}

    def sizes(self) -> dict[str, int]:
        return self._run(lambda db: dict(_by_use(db)))

    def least_used(self, size: int, may_go: Callable[[str], bool]) -> dict[str, int]:
        """The least recently used files that may go, with their sizes, until those reach `size`."""

        def read(db: sqlite3.Connection) -> dict[str, int]:
            files, freed = {}, 0
            with closing(_by_use(db)) as rows:
                for file, file_size in rows:
                    if may_go(file):
                        files[file] = file_size
                        if (freed := freed + file_size) >= size:
                            break
            return files

        return self._run(read)

    def count(self, sizes: Mapping[str, int]) -> None:
        """Count files against the limit, before they get their names."""
        now = time.time_ns()
        self._write((_UPSERT_FILE, [(name, size, now) for name, size in sizes.items()]))

    def use(
        self,
        files: Iterable[str] = (),
        seals: Mapping[str, Seal | None] = {},
        keys: Mapping[bytes, tuple[str, Sequence[str], str]] = {},
    ) -> None:
        """Note that `files` were used, in this order, and what is now known of files and keys.

        A key comes with its file, its referents, and its note as JSON.
        """
        texts = [(file, seal and str(seal)) for file, seal in seals.items()]
        rows = [
            (key, file, f"[{json.dumps(referents)},{note}]")
            for key, (file, referents, note) in keys.items()
        ]
        self._write(
            ("UPDATE files SET used = ? WHERE name = ?", list(enumerate(files, time.time_ns()))),
            ("UPDATE files SET identity = ?2 WHERE name = ?1", texts),
            (
                "INSERT OR REPLACE INTO keys VALUES (?, ?, ?, ?)",
                [(*row, digest_of_parts(*row)) for row in rows],
            ),
        )
        if rows:
            query = "SELECT coalesce(max(rowid), 0) FROM keys"
            (newest,) = self._run(lambda db: db.execute(query).fetchone())
            if newest % (_SPARE_KEYS // 10) < len(rows):
                self._write((_FORGET_SPARE_KEYS, [(newest - _SPARE_KEYS,)]))

    def forget(self, files: Iterable[str]) -> None:
        self._write(("DELETE FROM files WHERE name = ?", [(file,) for file in files]))

    def reconcile(self, sizes: Mapping[str, int]) -> None:
        """Count just these files."""
        counted = self.sizes()
        self.forget(sorted(counted.keys() - sizes.keys()))
        self.count({name: size for name, size in sizes.items() if counted.get(name) != size})
        self._write(("UPDATE total SET bytes = ?", [(sum(sizes.values()),)]))
        self.note_counted()

    def digest(self, identity: str, part: str) -> bytes | None:
        """The remembered digest of a part of the source with this identity."""
        query = "SELECT digest, checksum FROM digests WHERE identity = ? AND part = ?"
        with suppress(OSError):
            row = self._run(lambda db: db.execute(query, (identity, part)).fetchone())
            if row and _is_intact(row[1], identity, part, row[0]):
                return bytes(row[0])
        return None

    def remember(self, path: bytes, identity: str, part: str, digest: bytes) -> None:
        row = (identity, part, digest, digest_of_parts(identity, part, digest))
        oldest = f"rowid <= (SELECT max(rowid) FROM sources) - {_MOST_SOURCES}"
        self._write(
            ("DELETE FROM sources WHERE path = ? AND identity != ?", [(path, identity)]),
            ("INSERT OR IGNORE INTO sources VALUES (?, ?)", [(path, identity)]),
            (f"DELETE FROM sources WHERE {oldest}", [()]),
            ("INSERT OR REPLACE INTO digests VALUES (?, ?, ?, ?)", [row]),
        )

    def answer(self, key: bytes) -> str | None:
        rows = self._select("text, checksum FROM answers WHERE key", [key])
        return next((text for text, checksum in rows if _is_intact(checksum, key, text)), None)

    def add_answers(self, answers: Mapping[bytes, str]) -> None:
        oldest = f"rowid <= (SELECT max(rowid) FROM answers) - {_MOST_ANSWERS}"
        rows = [(*answer, digest_of_parts(*answer)) for answer in answers.items()]
        if rows:
            self._write(
                ("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", rows),
                (f"DELETE FROM answers WHERE {oldest}", [()]),
            )

    def forget_answers(self) -> None:
        self._write(("DELETE FROM answers", [()]))

    def sources(self) -> list[tuple[bytes, str]]:
        query = "SELECT * FROM sources WHERE typeof(path) = 'blob'"
        return self._run(lambda db: db.execute(query).fetchall())

    def forget_sources(self, paths: Iterable[bytes]) -> None:
        self._write(("DELETE FROM sources WHERE path = ?", [(path,) for path in paths]))

    def check(self) -> None:
        """Read all of the index, and make it anew if it is damaged."""
        self._disconnect()
        self._run(lambda db: _expect(db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]))

    def _select(self, query: str, values: Iterable[object]) -> list[Any]:
        """The rows whose column is among `values`. An index that cannot be read knows none."""
        wanted = list(values)

        def read(db: sqlite3.Connection) -> list[Any]:
            rows: list[Any] = []
            for start in range(0, len(wanted), _MOST_PARAMETERS):
                some = wanted[start : start + _MOST_PARAMETERS]
                rows += db.execute(f"SELECT {query} IN ({','.join('?' * len(some))})", some)
            return rows

        try:
            return self._run(read) if wanted else []
        except OSError:
            return []

    def _write(self, *statements: tuple[str, list[Any]]) -> None:
        def write(db: sqlite3.Connection) -> None:
            with db:
                db.execute("BEGIN")
                for statement, rows in statements:
                    db.executemany(statement, rows)

        if any(rows for _, rows in statements):
            self._run(write)

    def _run(self, work: Callable[[sqlite3.Connection], T], *, may_repair: bool = True) -> T:
        try:
            return work(self._connect())
        except (sqlite3.Error, UnicodeDecodeError) as error:
            self._disconnect()
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            # A damaged header can also make SQLite take the file for read-only.
            is_damage = code == sqlite3.SQLITE_READONLY and self.is_writable()
            if not may_repair or (code in _ERRNO and not is_damage):
                raise OSError(_ERRNO.get(code, errno.EIO), str(error), self._path) from None
        except FormatError:
            self._disconnect()
            raise
        for path in (self._path + "-journal", self._path):
            ownership.remove(path)
        return self._run(work, may_repair=False)

    def is_writable(self) -> bool:
        return all(os.access(path, os.W_OK) for path in (self._path, os.path.dirname(self._path)))

    def _connect(self) -> sqlite3.Connection:
        # Another process may have made the index anew, and a connection must not cross a fork.
        if self._connection is not None and self._opened_as == self._state():
            return self._connection
        self._disconnect()
        with suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_RDONLY, 0o600))
        for path in (self._path, self._path + "-journal"):
            _expect(not os.path.lexists(path) or stat.S_ISREG(os.lstat(path).st_mode))
        db = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        self._connection, self._opened_as = db, ()
        db.execute("PRAGMA trusted_schema = OFF")
        db.execute("PRAGMA synchronous = OFF")
        db.execute("PRAGMA temp_store = MEMORY")
        # A journal that stays needs no new space, so that a full disk can still be collected.
        db.execute("PRAGMA journal_mode = PERSIST")
        db.execute("PRAGMA journal_size_limit = 262144")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version == 0:
            self._create(db)
        elif version != _VERSION:
            raise FormatError(
                f"{self._path} has format {version}, and this release of arena reads only "
                f"{_VERSION}: upgrade arena, or delete that file, which is only a cache"
            )
        with suppress(sqlite3.OperationalError):  # A read-only index does without.
            for statement in _ADDITIONS:
                db.execute(statement)
        self._opened_as = self._state()
        return db

    def _create(self, db: sqlite3.Connection) -> None:
        db.execute("PRAGMA auto_vacuum = FULL")
        with db:
            db.execute("BEGIN")
            for statement in _SCHEMA:
                db.execute(statement)
            db.executemany(_UPSERT_FILE, [(*file, 0) for file in self._sizes_on_disk().items()])

    def _state(self) -> tuple[int, ...]:
        try:
            status = os.lstat(self._path)
        except FileNotFoundError:
            return (os.getpid(),)
        return os.getpid(), status.st_ino, status.st_mode, bool(status.st_size)

    def _disconnect(self) -> None:
        if self._connection is not None:
            with closing(self._connection):
                self._connection = None


def _records(rows: Iterable[Any]) -> dict[bytes, Record]:
    records = {}
    for key, file, text, checksum in rows:
        if _is_intact(checksum, key, file, text):
            with suppress(ValueError, TypeError, RecursionError):
                referents, note = json.loads(text)
                if all(map(FILE_NAME.fullmatch, files := [file, *referents])):
                    records[key] = Record(files, note)
    return records


def _by_use(db: sqlite3.Connection) -> Generator[tuple[str, int], None, None]:
    with closing(db.execute("SELECT name, size FROM files ORDER BY used")) as rows:
        for name, size in rows:
            _expect(isinstance(name, str) and FILE_NAME.fullmatch(name) and isinstance(size, int))
            yield name, size


def _expect(condition: object) -> None:
    if not condition:
        raise sqlite3.DatabaseError("the index is damaged")


def _is_intact(checksum: object, *fields: Any) -> bool:
    are_text = all(isinstance(field, bytes | str) for field in fields)
    return are_text and checksum == digest_of_parts(*fields)
