"""A contract for import-linter, which has no wildcard for names that start with an underscore."""

from importlinter import Contract, ContractCheck, output


class NoPrivateImports(Contract):
    """No layer, which is a package just below the root, imports a private module of another."""

    def check(self, graph, verbose):
        found = [
            f"{importer} -> {imported}"
            for importer in sorted(graph.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if importer.split(".")[1:2] != imported.split(".")[1:2]
            and any(part.startswith("_") for part in imported.split(".")[2:])
        ]
        return ContractCheck(kept=not found, metadata={"imports": found})

    def render_broken_contract(self, check):
        for line in check.metadata["imports"]:
            output.print_error(line)
