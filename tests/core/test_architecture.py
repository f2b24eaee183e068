"""The rules that keep the design open: imports point one way, and stages are called through typed objects."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

from tests.manual import ROOT

LAYERS = ["graphs", "deployments", "cluster", "triptych"]
SOURCES = {path.relative_to(ROOT): path.read_text("utf-8") for top in LAYERS for path in ROOT.glob(f"{top}/**/*.py")}


def imports(text):
    """Also those inside functions, and those that are only for type checking."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape these checks"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_the_cores_packages_have_no_import_cycle():
    needs = defaultdict(set)
    for path, text in SOURCES.items():
        if path.parts[0] == "triptych":
            package = path.with_suffix("").parts[1]
            needs[package] |= {name[1] for name in imports(text) if name[0] == "triptych"} - {package}
    order = list(TopologicalSorter(needs).static_order())
    assert order.index("runtime") < order.index("models") < order.index("chat") < order.index("imagegen")


def test_each_layer_imports_only_those_below_it_and_the_core_no_ray():
    for path, text in SOURCES.items():
        above = set(LAYERS[: LAYERS.index(path.parts[0])])
        if path.parts[0] == "triptych":
            above.add("ray")
        assert not above & {name[0] for name in imports(text)}, path


def test_no_stage_is_called_by_a_methods_name():
    """Handles take any attribute as a method. So only the back ends and the monitor may call through them."""
    by_name = re.compile(r"method_name|def __getattr__|getattr\([^()]*(\([^()]*\))?[^()]*\)\(")
    # These hold no stage and no task, and some of them reach into other libraries' objects.
    below_stages = ("triptych/runtime/", "triptych/engines/")
    found = [str(path) for path, text in SOURCES.items() if by_name.search(text)]
    assert [path for path in found if not path.startswith(below_stages)] == []
    callers = {str(path) for path, text in SOURCES.items() if re.search(r"\.(remote|broadcast)\(", text)}
    # Its one task only imports a module.
    callers.discard("graphs/warm_workers.py")
    assert callers <= {f"deployments/{name}.py" for name in ("actor_pool", "backend", "monitor", "ranks")}


def test_the_ingress_imports_no_torch():
    program = "import sys, deployments.ingress, deployments.cache, triptych.kinds; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
