"""Checks that C++ includes go one way, with the import graph that import-linter uses for Python."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import grimp

# Each includes only from those below it. Folders on one line do not include each other.
LAYERS = [
    "scenarios",
    "models",
    "include",
    "harness/cli python/binding",
    "harness/suite",
    "harness/kernel_checks harness/tracing",
    "harness/diagnosis",
    "harness/training",
    "harness/emulation",
    "harness/dispatch",
    "harness/gpu",
    "harness/report",
    "harness/compare",
    "harness/trace",
    "harness/arithmetic",
    "harness/io harness/sandbox",
]
FOLDERS = [folder for layer in LAYERS for folder in layer.split()]
# As a user's scenarios would, these reach the harness only through include/amp_regress.
USERS_OF_PUBLIC_HEADERS = ("scenarios", "models")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def folder_of(file: str) -> str | None:
    return next((folder for folder in FOLDERS if file.startswith(f"{folder}/")), None)


def problems_in(root: Path) -> Iterator[str]:
    graph = grimp.ImportGraph()
    for name in FOLDERS:
        graph.add_module(name)
    for top in sorted({name.partition("/")[0] for name in FOLDERS}):
        for path in sorted(root.glob(f"{top}/**/*")):
            if path.suffix not in (".h", ".cpp"):
                continue
            file = path.relative_to(root).as_posix()
            if (folder := folder_of(file)) is None:
                yield f"{file}: its folder needs a place in LAYERS of ci/lib/include_direction.py"
                continue
            for number, header in includes_of(path, root):
                if (target := folder_of(header)) not in (None, folder):
                    graph.add_import(
                        importer=folder,
                        imported=target,
                        line_number=number,
                        line_contents=f"{file}:{number}: includes {header}",
                    )
    yield from includes_going_up(graph)
    for user in USERS_OF_PUBLIC_HEADERS:
        for target in sorted(graph.find_modules_directly_imported_by(user)):
            if target.startswith("harness/"):
                for line in lines_between(graph, user, target):
                    yield f"{line}, which is not a public header"


def includes_of(path: Path, root: Path) -> Iterator[tuple[int, str]]:
    """The project's own headers, by line number and from the root."""
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if found := INCLUDE.match(line):
            places = (base / found[1] for base in (path.parent, root, root / "include"))
            header = next((place.resolve() for place in places if place.is_file()), None)
            if header is not None and header.is_relative_to(root):
                yield number, header.relative_to(root).as_posix()


def includes_going_up(graph: grimp.ImportGraph) -> Iterator[str]:
    layers = [grimp.Layer(*layer.split()) for layer in LAYERS]
    found = graph.find_illegal_dependencies_for_layers(layers)
    for lower, higher in sorted((each.importer, each.imported) for each in found):
        for line in lines_between(graph, lower, higher):
            yield f"{line}, but {lower} may not use {higher}"


def lines_between(graph: grimp.ImportGraph, importer: str, imported: str) -> list[str]:
    details = graph.get_import_details(importer=importer, imported=imported)
    return sorted(detail["line_contents"] for detail in details)


if __name__ == "__main__":
    sys.exit("\n".join(problems_in(Path.cwd().resolve())) or None)
