"""Imports run one way, and each library stays behind its door."""

import ast
import graphlib
import json
import re

import pytest

import sseproxy
from sseproxy.formats.registry import PROVIDER_FORMATS
from tests.support.environment import ROOT
from tests.support.serve import run_python

PACKAGE = ROOT / "sseproxy"
LAYERS = [  # a part may import those of its own line and of the lines below
    "__main__ flask",
    "cli",
    "__init__ testing web",
    "engine",
    "accounting",
    "monitoring",
    "storage",
    "server",
    "operations routing upstream",
    "gate providers",
    "config translate",
    "formats",
    "framing",
    "core",
]
DEPTH = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}
CORE = {"gate", "translate", "formats", "framing", "operations", "core"}


def imports():
    """Each (part of sseproxy, full name that it imports)."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((part, each.name) for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((part, f"{node.module}.{each.name}") for each in node.names)


def users_of(*libraries):
    return {part for part, name in imports() if name.partition(".")[0] in libraries}


def test_imports_run_one_way():
    own = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("sseproxy.")}
    assert {(part, other) for part, other in own if DEPTH.get(other, DEPTH["__init__"]) < DEPTH[part]} == set()


def test_no_imports_form_a_circle():
    """Those inside functions and under TYPE_CHECKING count too."""
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    graph = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module in files:
                modules = (f"{node.module}.{each.name}" for each in node.names)
                graph[name] |= {module if module in files else node.module for module in modules}
    assert "sseproxy.engine.reply" in graph["sseproxy.engine.engine"]
    graphlib.TopologicalSorter(graph).prepare()


def names_a_format(node):
    """A comparison or a `case` that names a format, as text or as its `FORMAT`."""
    if not isinstance(node, ast.Compare | ast.MatchValue):
        return False
    parts = list(ast.walk(node))
    texts = {part.value for part in parts if isinstance(part, ast.Constant)}
    return bool(texts & PROVIDER_FORMATS.keys()) or any(getattr(part, "attr", "") == "FORMAT" for part in parts)


def test_only_the_formats_branch_on_a_formats_name():
    assert names_a_format(ast.parse('format in ("gemini", "vertex")').body[0].value)
    found = [
        f"{path.relative_to(ROOT)}: {ast.unparse(node)}"
        for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("formats/**/*.py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if names_a_format(node)
    ]
    assert not found


def test_only_upstream_calls_providers():
    assert users_of("requests", "urllib3") == {"upstream"}


def test_only_the_web_layer_knows_werkzeug():
    assert users_of("werkzeug") - {"cli", "flask", "testing"} == {"web"}  # the demo adds faults to the fake provider
    assert users_of("flask") == {"flask"}


def test_only_the_server_package_knows_gunicorn():
    assert users_of("gunicorn") == {"server"}


def test_no_module_is_loose_and_no_package_hides_code():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py", "flask.py", "testing.py"}
    for path in PACKAGE.glob("*/**/__init__.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        assert not any(isinstance(node, ast.ClassDef | ast.FunctionDef) for node in nodes), path


def test_upstream_uses_no_private_name_of_a_library():
    for path in PACKAGE.glob("upstream/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) == "self", f"{path}: {ast.unparse(node)}"
    assert not [name for part, name in imports() if part == "upstream" and "._" in name]


def test_the_core_has_no_clock_socket_or_thread():
    assert not CORE & users_of("time", "datetime", "socket", "select", "logging")
    assert not (CORE - {"core"}) & users_of("threading", "os")


def test_nothing_is_async():
    assert not users_of("asyncio", "anyio", "trio")


def test_the_public_names():
    classes = "Answer Config ConfigError Failed Gateway Incoming Record Refused Result ToolCall User"
    assert sseproxy.__all__ == [*classes.split(), "__version__", "create_app", "relay"]


def test_commands_that_serve_nothing_load_no_web_library(tmp_path):
    code = (
        "import sys; from sseproxy.cli.main import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    )
    loaded = run_python("-c", code, folder=tmp_path).stdout.split()
    assert "sseproxy.cli.reports" in loaded and not {"werkzeug", "requests"} & set(loaded)


@pytest.mark.parametrize(
    "code",
    [
        "from sseproxy.cli.main import main; main(['--help'], standalone_mode=False)",
        "sseproxy.Gateway(sseproxy.Config.from_dict({'providers': {'ollama': {}}}))",
    ],
)
def test_starting_loads_and_changes_nothing_needless(tmp_path, code):
    script = f"""
import json, sys, threading
interval, sockets = sys.getswitchinterval(), []
import requests  # urllib3 opens a socket to look for IPv6
sys.addaudithook(lambda event, _: event.startswith("socket.") and sockets.append(event))
import sseproxy
{code}
print(json.dumps([sorted(sys.modules), threading.active_count(), sockets, sys.getswitchinterval() == interval]))
"""
    modules, *rest = json.loads(run_python("-c", script, folder=tmp_path).stdout.splitlines()[-1])
    assert not {"sqlite3", "redis", "jinja2", "genai_prices", "pydantic", "prometheus_client"} & set(modules)
    assert rest == [1, [], True]
    assert not list(tmp_path.iterdir())
