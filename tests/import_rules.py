"""Two import-linter contracts that it does not have built in. `pyproject.toml` applies them to every package."""

import graphlib

import grimp
from importlinter import Contract, ContractCheck, output


class _Rule(Contract):
    def check(self, graph, verbose):
        faults = sorted(self.faults(graph))
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check):
        for fault in check.metadata["faults"]:
            output.print_error(fault)


class PrivateModules(_Rule):
    """A module `package._name` is imported only from inside `package`, so others go through its `__init__`."""

    def faults(self, graph):
        for module in graph.modules:
            package, underscore, _ = module.partition("._")
            for importer in graph.find_modules_that_directly_import(module) if underscore else ():
                if not f"{importer}.".startswith(f"{package}."):
                    yield f"{importer} imports {module}; import the name from {package}, and list it in its __all__"


class NoRuntimeCycles(_Rule):
    """No module imports itself through others, even inside a function. Imports for annotations do not count."""

    def faults(self, graph):
        packages = self.session_options["root_packages"]
        graph = grimp.build_graph(*packages, exclude_type_checking_imports=True, cache_dir=None)
        imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            yield " -> ".join(reversed(error.args[1]))
