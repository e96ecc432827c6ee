"""The code that docs/flask.md and the README print."""

import re
import shlex
import subprocess
import zipfile

import flask
import pytest
import requests

from tests.support.environment import PATIENCE, ROOT, wait_for
from tests.support.reader import read_stream
from tests.support.serve import Served, run_python


def printed(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/flask.md").read_text(encoding="utf-8"), re.M | re.S)


def test_the_tutorial_prints_the_example():
    def lines(text):
        return list(filter(None, text.splitlines()))

    assert lines("".join(printed("python"))) == lines((ROOT / "examples/chat/app.py").read_text(encoding="utf-8"))


def test_it_runs_from_a_wheel_in_an_empty_folder(tmp_path):
    built = run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, folder=ROOT)
    assert built.returncode == 0, built.stderr
    site, folder = tmp_path / "site", tmp_path / "chat"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    folder.mkdir()
    (folder / "app.py").write_text("".join(printed("python")), encoding="utf-8")
    [copy] = [command for command in printed("sh") if command.startswith("cp ")]
    subprocess.run(copy.replace("PATH/TO/CLONE", shlex.quote(str(ROOT))), shell=True, cwd=folder, check=True)
    env = {"PYTHONPATH": str(site)}  # it comes before the clone
    assert str(site) in run_python("-c", "import sseproxy; print(sseproxy)", folder=folder, env=env).stdout

    arguments = ("flask", "--app", folder / "app.py", "run", "--port", "0")
    with Served(arguments=arguments, env=env) as app, requests.Session() as browser:

        def get(path):
            return browser.get(app.url + path, timeout=PATIENCE)

        def post(path, **form):
            token = re.search(r'name="csrf_token" value="(.+?)"', get(path).text)[1]
            return browser.post(app.url + path, form | {"csrf_token": token}, timeout=PATIENCE).text

        def ask():
            return read_stream("openai", get(re.search(r'data-url="(.+?)"', post("/", question="Hi"))[1]).content)

        post("/login", name="ada", password="made-up password", register="")
        whole = ask()
        assert whole.stop == "end" and whole.text.startswith("This answer is scripted")
        wait_for(lambda: whole.text in get("/").text, "the answer to be saved")
        assert ask().error and get("/static/chat.js").ok


@pytest.mark.parametrize(
    "env", [{"CHAT_MODEL": "ollama/llama3.2"}, {"CHAT_MODEL": "deepseek/deepseek-chat", "DEEPSEEK_API_KEY": "made-up"}]
)
def test_one_variable_names_a_real_model(tmp_path, env):
    (tmp_path / "app.py").write_text("".join(printed("python")), encoding="utf-8")
    run = run_python("-m", "flask", "sseproxy", "validate", folder=tmp_path, env=env)
    assert (run.returncode, run.stdout) == (0, "SSEPROXY is valid.\n"), run.stderr


def test_the_readmes_view(fake, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    code, changes = re.subn('(?<="deepseek": {)', f'"base_url": "{fake.table()["base_url"]}", ', code)
    assert changes == 1  # only the address differs from what is printed
    monkeypatch.setenv("DEEPSEEK_API_KEY", "made-up")
    app = flask.Flask("readme", instance_path=str(tmp_path))
    user = type("Ada", (), {"id": 1})
    exec(code, {"app": app, "request": flask.request, "current_user": user, "login_required": lambda view: view})
    fake.says("Hello")
    response = app.test_client().post("/chat", json=[{"role": "user", "content": "Hi"}], buffered=True)
    app.extensions["sseproxy"].close()
    assert read_stream("openai", response.data).text == "Hello"
