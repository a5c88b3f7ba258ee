"""What is public stays as it is listed, and explains itself."""

import ast
import doctest
import graphlib
import importlib
import inspect
from pathlib import Path

import pytest

import gocunets_py as gn
from gocunets_py.backends import handler as handlers
from gocunets_py.ir.graph import placeholder
from tests.support import public

ROOT = Path(__file__).parents[2]
NAMES = dict(public.names())
ORDER = """errors support tensor ir ops planner backends tracing nn layers data network schedules losses optimizers
augment metrics callbacks trainers models onnx torch testing cli __init__ __main__""".split()  # noqa: SIM905


def test_the_listing_is_current():
    listed = (ROOT / "docs/public-names.txt").read_text().splitlines()
    assert public.listing().splitlines() == listed, "If the change is meant, run: make public-names"


@pytest.mark.parametrize("name", [name for name in gn.__all__ if inspect.ismodule(getattr(gn, name))])
def test_a_public_module_imports_by_its_name_and_shows_nothing_else(name):
    module = importlib.import_module(f"gocunets_py.{name}")
    assert module is getattr(gn, name)
    shown = {key for key, item in vars(module).items() if key[0] != "_" and not inspect.ismodule(item)}
    assert shown == set(module.__all__)


@pytest.mark.parametrize("name", NAMES)
def test_docstrings_exist_and_their_examples_run(name, monkeypatch, tmp_path):
    item = NAMES[name]
    if name.startswith("gn.onnx."):
        pytest.importorskip("onnx")
    members = public.members(item) if inspect.isclass(item) else {}
    documented = {
        key: member.__doc__
        for key, member in members.items()
        if key[0] != "_" and (inspect.isfunction(member) or isinstance(member, property))
    }
    assert ">>> " in item.__doc__ and all(documented.values()), documented

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(handlers, "_choose", handlers.BACKENDS["reference"])  # so that nothing is compiled
    monkeypatch.setattr(handlers, "_shared", None)
    for text in [item.__doc__, *documented.values()]:
        namespace = public.example_namespace() | {"__name__": "example"}
        if name.startswith("gn.ops."):
            namespace |= {"ctx": public.context(), "x": placeholder(namespace["x"].shape, namespace["x"].dtype)}
        examples = doctest.DocTestParser().get_doctest(text, namespace, name, None, 0)
        assert not doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(examples).failed


def imported_packages(path):
    """The top-level parts of the package that a file imports, wherever in it. An absolute import is given whole."""
    folders = path.parent.relative_to(ROOT).parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            parts = [*folders[1 : len(folders) + 1 - node.level], *filter(None, (node.module or "").split("."))]
            yield from parts[:1] or [alias.name for alias in node.names]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (module for module in modules if module.startswith("gocunets_py"))


def test_imports_are_relative_and_point_one_way():
    package, wrong = ROOT / "gocunets_py", []
    for path in package.rglob("*.py"):
        allowed = ORDER[: 1 + ORDER.index(path.relative_to(package).parts[0].removesuffix(".py"))]
        wrong += [f"{path} imports {name}" for name in imported_packages(path) if name not in allowed]
    assert not wrong


def imported_files(path):
    """Also those that are imported inside a function, or only for their types."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                places = [base / f"{alias.name}.py", base / alias.name / "__init__.py", base.with_suffix(".py")]
                yield next((place for place in places if place.exists()), base / "__init__.py")


def test_no_files_import_each_other_in_a_circle():
    imports = {path: set(imported_files(path)) for path in (ROOT / "gocunets_py").rglob("*.py")}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_the_catalogue_of_layers_is_written_with_the_public_operations():
    for path in ROOT.glob("gocunets_py/layers/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                names = {alias.name for alias in node.names}
                assert node.module in ("errors", "nn", "ops") or (node.module, names) == (None, {"nn"}), path
                assert node.module != "ops" or names <= set(gn.ops.__all__), path
