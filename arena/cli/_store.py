"""`arena store`: what a store holds, and tidying it."""

import argparse
import dataclasses
from typing import Any

from arena.cli._output import Commands, format_size, print_json, print_table

_EXAMPLES = """\
examples:
  arena store list cache      what takes the space, and what keeps it
  arena store gc cache        remove all that no name reaches and no process holds
  arena store verify cache    read everything, and fail if a name is damaged"""

_ACTIONS = {
    "list": "show the names, the largest entries, and what keeps each",
    "gc": "remove all that no name reaches and no live process holds",
    "verify": "read everything: drop damaged unnamed entries, and report damaged names",
}
_SHOWN = 20


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "store",
        help="list, collect or verify a store of weights",
        description="Look after a store. Other processes may use it meanwhile.",
        epilog=_EXAMPLES,
    )
    actions = parser.add_subparsers(title="actions", dest="action", metavar="ACTION", required=True)
    for name, text in _ACTIONS.items():
        action = actions.add_parser(name, help=text, description=text.capitalize() + ".")
        action.add_argument("folder", metavar="FOLDER", help="the store")
        action.add_argument("--json", action="store_true", help="print everything as JSON")


def run(args: argparse.Namespace) -> None:
    from arena.store import _collector, _listing
    from arena.store._folder import open_folder

    folder = open_folder(args.folder, create=False)
    if args.action == "list":
        facts, show = _listing.listing(folder), _show_listing
    elif args.action == "gc":
        facts, show = dataclasses.asdict(_collector.collect(folder)), _show_collection
    else:
        facts, show = _collector.verify(folder), _show_verification
    if args.json:
        print_json(facts)
    else:
        show(facts)


def _show_listing(facts: dict[str, Any]) -> None:
    entries, free = facts["entries"], format_size(facts["collectable_bytes"])
    print(f"{_entries(len(entries))} of {format_size(facts['stored_bytes'])}; gc would free {free}")
    if facts["names"]:
        print("\nnames")
        print_table(map(_name_row, facts["names"]), ">>><")
    if entries:
        print("\nlargest entries, and what keeps them")
        print_table(map(_entry_row, entries[:_SHOWN]), "><<")
    if len(entries) > _SHOWN:
        print(f"  and {len(entries) - _SHOWN:,} more: see --json")


def _name_row(name: dict[str, Any]) -> tuple[str, ...]:
    own = f"({format_size(name['own_bytes'])} not shared)"
    return format_size(name["bytes"]), own, _entries(name["entries"]), name["name"]


def _entry_row(entry: dict[str, Any]) -> tuple[str, ...]:
    keepers = [f"name {name!r}" for name in entry["names"]]
    keepers += [f"process {pid}" if pid else "a read-only process" for pid in entry["processes"]]
    more = f" and {len(keepers) - 3:,} more" if len(keepers) > 3 else ""
    file = entry["file"][:12] + entry["file"][64:]
    return format_size(entry["bytes"]), file, (", ".join(keepers[:3]) or "nothing") + more


def _show_collection(facts: dict[str, Any]) -> None:
    print(f"Removed {_entries(facts['freed_blobs'])} of {format_size(facts['freed_bytes'])}.")


def _show_verification(facts: dict[str, Any]) -> None:
    print(f"Whole: {_entries(facts['entries'])} of {format_size(facts['stored_bytes'])}.")
    if facts["dropped"]:
        print(f"Damaged, and dropped: {_entries(facts['dropped'])} that no name reached.")


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"
