"""`arena store`: what a store holds, and tidying it."""

import argparse
import dataclasses
from datetime import datetime
from typing import Any

from arena.cli._output import Commands, format_size, print_json, print_table, printable

_EXAMPLES = """\
examples:
  arena store list cache             what takes the space, and what keeps it
  arena store remove cache chat      remove a name, so that a gc may take its files
  arena store gc cache               remove all that no name reaches and no process holds
  arena store gc cache --limit 2GiB  the same, but keep the last used that fit
  arena store verify cache           read everything, and fail if a name is damaged"""

_ACTIONS = {
    "list": "show the variants, the names, and what else takes the space",
    "remove": "remove names, whose files stay until a gc or the limit",
    "gc": "remove all that no name reaches and no live process holds",
    "verify": "read everything: drop damaged unnamed entries, and report damaged names",
}
_SHOWN = 20


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "store",
        help="list, tidy or verify a store of weights",
        description="Look after a store. Other processes may use it meanwhile.",
        epilog=_EXAMPLES,
    )
    actions = parser.add_subparsers(title="actions", dest="action", metavar="ACTION", required=True)
    for name, text in _ACTIONS.items():
        action = actions.add_parser(name, help=text, description=text.capitalize() + ".")
        action.add_argument("folder", metavar="FOLDER", help="the store")
        action.add_argument("--json", action="store_true", help="print everything as JSON")
        if name == "remove":
            action.add_argument("names", metavar="NAME", nargs="+", help="a name in the store")
        if name == "gc":
            text = "stop when the entries fit in this, such as 2GiB: the last used stay"
            action.add_argument("--limit", metavar="SIZE", help=text)


def run(args: argparse.Namespace) -> None:
    from arena.store import maintenance

    if args.action == "list":
        facts, show = maintenance.listing(args.folder), _show_listing
    elif args.action == "remove":
        maintenance.remove(args.folder, args.names)
        facts, show = {"removed": list(dict.fromkeys(args.names))}, _show_removal
    elif args.action == "gc":
        collection = maintenance.collect(args.folder, args.limit)
        facts, show = dataclasses.asdict(collection), _show_collection
    else:
        facts, show = maintenance.verify(args.folder), _show_verification
    if args.json:
        print_json(facts)
    else:
        show(facts)


def _show_listing(facts: dict[str, Any]) -> None:
    entries, free = facts["entries"], format_size(facts["collectable_bytes"])
    print(f"{_entries(len(entries))} of {format_size(facts['stored_bytes'])}; gc would free {free}")
    if facts["variants"]:
        print("\nvariants, the last used first (sizes count the weights that they share)")
        print_table(map(_variant_row, facts["variants"]), "><<<")
    if facts["names"]:
        print("\nnames")
        print_table(map(_name_row, facts["names"]), ">>><")
    if others := [entry for entry in entries if not entry["in_variant"]]:
        print("\nlargest entries outside variants, and what keeps them")
        print_table(map(_entry_row, others[:_SHOWN]), "><")
    if len(others) > _SHOWN:
        print(f"  and {len(others) - _SHOWN:,} more: see --json")


def _variant_row(variant: dict[str, Any]) -> tuple[str, ...]:
    used = "unknown"
    if variant["last_use"]:
        used = f"{datetime.fromisoformat(variant['last_use']).astimezone():%Y-%m-%d %H:%M}"
    details = [f"{name}={text}" for name, text in variant["options"].items()]
    details += [f"(named {name!r})" for name in variant["names"]]
    return format_size(variant["bytes"]), used, variant["model"], " ".join(details)


def _name_row(name: dict[str, Any]) -> tuple[str, ...]:
    own = f"({format_size(name['own_bytes'])} not shared)"
    return format_size(name["bytes"]), own, _entries(name["entries"]), name["name"]


def _entry_row(entry: dict[str, Any]) -> tuple[str, ...]:
    keepers = [f"name {name!r}" for name in entry["names"]]
    keepers += [f"process {pid}" if pid else "a reader" for pid in entry["processes"]]
    more = f" and {len(keepers) - 3:,} more" if len(keepers) > 3 else ""
    return format_size(entry["bytes"]), (", ".join(keepers[:3]) or "nothing") + more


def _show_removal(facts: dict[str, Any]) -> None:
    names = ", ".join(map(repr, facts["removed"]))
    print(f"Removed {printable(names)}. `arena store gc` frees the space.")


def _show_collection(facts: dict[str, Any]) -> None:
    print(f"Removed {_entries(facts['freed_blobs'])} of {format_size(facts['freed_bytes'])}.")


def _show_verification(facts: dict[str, Any]) -> None:
    print(f"Whole: {_entries(facts['entries'])} of {format_size(facts['stored_bytes'])}.")
    if facts["dropped"]:
        print(f"Damaged, and dropped: {_entries(facts['dropped'])} that no name reached.")


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"
