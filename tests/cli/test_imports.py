"""What `serve` has imported by the time that it starts its workers."""

from tests.support.serve import run_python

PROGRAM = """
import sys
from sseproxy.cli.main import main
from sseproxy.server import launcher

launcher.launch = lambda *arguments: print(*sys.modules)
main(["serve", "--upstream", "http://127.0.0.1:1", "--format", "openai", "--port", "0"])
"""


def test_serve_imports_no_page_and_no_other_command(tmp_path):
    loaded = set(run_python("-c", PROGRAM, folder=tmp_path).stdout.split())
    commands = {name.removeprefix("sseproxy.cli.") for name in loaded if name.startswith("sseproxy.cli.")}
    assert commands == {"main", "options", "serve"}
    assert not loaded & {"sseproxy.web.status_pages", "jinja2", "statistics", "dotenv"}
