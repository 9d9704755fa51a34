"""What holds for the package as a whole."""

import ast
import doctest
import graphlib
import importlib
import re
import string
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(ROOT / top).with_suffix("").parts): path
    for top in ("lib", "adapters")
    for path in sorted((ROOT / top).rglob("*.py"))
}
# From the bottom up. A part imports only from the rows before its own, and the top-level modules come before all.
LAYERS = [
    {"stores", "batching"},
    {"media", "tokens"},
    {"formats"},
    {"read", "template"},
    {"decontamination"},
    {"chat"},
    {"corpus", "rollout"},
    {"recipe"},
    {"cli"},
    {"__init__", "__main__"},
]
PUBLIC_MODULES = ("turnpack", "turnpack.layout", "turnpack.options")
HEIGHT = {part: height for height, parts in enumerate(LAYERS, 1) for part in parts}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_imports_run_one_way_and_only_adapters_import_frameworks():
    for name, path in SOURCES.items():
        package, layer = name.split(".")[:2]
        imported = list(imports(path))
        frameworks = {module.split(".")[0] for module in imported} & {"torch", "jax", "ray", "megatron"}
        allowed = {"_tensors": {"torch"}, "hf": {"torch"}, "tunix": {"jax"}, "megatron": {"torch", "megatron"}}.get(
            layer, {layer}
        )
        assert frameworks <= (allowed if package == "turnpack_adapters" else set()), name
        if package == "turnpack":
            layers = {module.split(".")[1] for module in imported if module.startswith("turnpack.")}
            assert all(HEIGHT.get(part, -1) < HEIGHT.get(layer, 0) for part in layers - {layer}), name
            assert layer == "cli" or not any(module.startswith("turnpack_adapters") for module in imported), name


def test_adapters_use_only_the_librarys_public_names():
    public = {name: importlib.import_module(name).__all__ for name in PUBLIC_MODULES}
    used = set()
    for path in (path for name, path in SOURCES.items() if name.startswith("turnpack_adapters")):
        assert {module for module in imports(path) if module.split(".")[0] == "turnpack"} <= public.keys(), path
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module in public:
                used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "turnpack":
                used.add(("turnpack", node.attr))
    assert {module for module, _ in used} == public.keys()
    assert {(module, name) for module, name in used if name not in public[module]} == set()


def test_the_modules_import_each_other_in_no_circle():
    graph = {name: set(imports(path)) & set(SOURCES) for name, path in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_every_package_says_what_it_is_for_and_no_folder_is_crowded():
    for name, path in SOURCES.items():
        if path.name == "__init__.py":
            assert ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))), name
            assert len(list(path.parent.glob("*.py"))) <= 18, name


def test_each_explanation_has_a_text_for_each_gap_and_a_field_for_each_value():
    for name, path in SOURCES.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "explain":
                fields = [field for _, field, _, _ in string.Formatter().parse(node.args[0].value)]
                assert fields.count("") == len(node.args) - 1, (name, node.lineno)
                named = {field.rpartition(".")[2] for field in fields if field}
                assert {keyword.arg for keyword in node.keywords} <= named, (name, node.lineno)


def test_importing_turnpack_loads_no_heavy_library():
    heavy = "{'grain', 'jax', 'torch', 'transformers', 'datasets', 'pyarrow', 'jinja2'}"
    assert python(f"import sys, turnpack, turnpack.cli.main; print({heavy} & set(sys.modules))") == "set()"


def test_the_main_job_needs_none_of_the_extras():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "orbax", "ray", "PIL", "matplotlib"]))
import turnpack
chat = turnpack.ChatFormat.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
run = turnpack.batches(turnpack.prepare("examples/chats.jsonl", chat), seq_len=256, global_batch_size=2)
print(sum(batch["segment_ids"].max(1).sum() for batch in run))
"""
    assert python(script) == "40"


@pytest.mark.parametrize("name", [name for name, path in SOURCES.items() if ">>> " in path.read_text(encoding="utf-8")])
def test_the_docstrings_examples_hold(name):
    failed, attempted = doctest.testmod(importlib.import_module(re.sub(r"\.__init__$", "", name)))
    assert (failed, attempted > 0) == (0, True)
