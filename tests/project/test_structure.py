"""Who may import whom, and where JAX's private names may appear."""

import ast
import graphlib
import importlib.util
import re

from helpers import ROOT

from shapebuckets._jax.versions import FEATURES

LIBRARY = sorted((ROOT / "shapebuckets").rglob("*.py"))
# Each may import only those before it.
LAYERS = [
    *("_errors", "_tables", "_sizes", "_jax", "_program", "_masking", "_observe", "_engine"),
    *("_front", "hosting", "nnx", "__init__", "__main__"),
]


def imports(file):
    """Each name that a file imports, in full, with what the file calls it."""
    package = ".".join(file.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, alias.asname) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{a.name}", a.asname or a.name) for a in node.names)


def layer(file):
    return file.relative_to(ROOT / "shapebuckets").parts[0].removesuffix(".py")


def parts_imported(file):
    return {name.split(".")[1] for name, _ in imports(file) if name.startswith("shapebuckets.")}


def test_packages_import_one_way():
    for file in LIBRARY:
        assert parts_imported(file) <= {*LAYERS[: LAYERS.index(layer(file)) + 1]}, file


def test_no_files_import_each_other():
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in LIBRARY}
    graph = {
        module: {
            each
            for name, _ in imports(file)
            for each in (name, name.rpartition(".")[0])
            if each in modules
        }
        for module, file in modules.items()
    }
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(LIBRARY)


def test_the_tests_have_the_folders_of_the_source():
    folders = {layer(file) for file in LIBRARY if file.parent != ROOT / "shapebuckets"}
    assert len(folders) == 7
    assert all((ROOT / "tests" / name.lstrip("_")).is_dir() for name in folders)
    assert not [*(ROOT / "tests").glob("test_*.py")]


def test_the_size_algebra_needs_no_jax():
    used = {name for file in LIBRARY if layer(file) == "_sizes" for name, _ in imports(file)}
    assert [name for name in used if name.startswith("jax")] == []


def test_the_worker_imports_nothing_private():
    used = {part for file in (ROOT / "service").rglob("*.py") for part in parts_imported(file)}
    assert [part for part in used if part.startswith("_")] == []


def test_private_jax_names_and_the_stack_are_used_in_one_place():
    private = re.compile(
        r"jax\._src|jaxlib|_getframe|currentframe|walk_stack|walk_tb|\.f_back"
        r"|Caller\(\)|in str\(error\)"
    )
    before_jax = ROOT / "shapebuckets/_front/launch/imports.py"  # `_jax` would import JAX
    outside = [file for file in LIBRARY if layer(file) != "_jax" and file != before_jax]
    assert [file for file in outside if private.search(file.read_text())] == []


def test_every_private_name_is_checked_on_import():
    used = set()
    for file in (ROOT / "shapebuckets/_jax").glob("*.py"):
        modules = {as_: name for name, as_ in imports(file) if re.match("jax._src|jaxlib", name)}
        used |= {(module, "") for module in modules.values()}
        used |= {
            (modules[node.value.id], node.attr)
            for node in ast.walk(ast.parse(file.read_text()))
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in modules
        }
    tables = [item for feature in FEATURES for item in feature.names.items()]
    listed = {(module, name) for module, names in tables for name in ["", *names.split()]}
    assert used == listed


def test_every_private_attribute_is_checked_on_import():
    read = {
        node.attr
        for file in (ROOT / "shapebuckets/_jax").glob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute)
        and re.match("_[a-z]", node.attr)
        and getattr(node.value, "id", "") not in ("self", "store", "sys")
    }
    tables = (table for each in FEATURES for table in (each.names, each.attributes))
    assert read <= {name for table in tables for names in table.values() for name in names.split()}
