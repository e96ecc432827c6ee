"""`env_file`, and what `serve` makes of the variables."""

import os

import pytest

from sseproxy import Config, ConfigError
from sseproxy.config.loading import outline
from tests.support import answers
from tests.support.client import ask
from tests.support.provider import RESET, Reply
from tests.support.reader import assert_same
from tests.support.serve import run_sseproxy


@pytest.fixture
def path(tmp_path):
    (tmp_path / "sseproxy.toml").write_text('server.env_file = ".env"\nproviders.groq.api_key_env = "A_KEY"\n')
    return tmp_path / "sseproxy.toml"


@pytest.mark.parametrize(
    "text",
    [
        "A_KEY=se#cret",
        '\ufeffexport A_KEY="se#cret"\r\n',
        "# Zürich\n\n  A_KEY = 'se#cret'  # rotated\nOTHER\n",
        "A_KEY=old\rA_KEY=se#cret \r",
        "PART=se\nA_KEY=${PART}#cret\n",
    ],
)
def test_the_file_is_read_as_people_write_it_and_changes_no_variable(path, text):
    path.with_name(".env").write_bytes(text.encode())
    assert Config.from_file(path).secrets == {"A_KEY": "se#cret"} and "A_KEY" not in os.environ


@pytest.mark.parametrize(("own", "taken"), [("own", "own"), ("", "file")])
def test_the_processs_own_variable_wins_unless_it_is_empty(path, monkeypatch, own, taken):
    path.with_name(".env").write_text("A_KEY=file")
    monkeypatch.setenv("A_KEY", own)
    assert Config.from_file(path).secrets == {"A_KEY": taken}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "server.env_file: .env cannot be read"),
        ("A_KEY=x".encode("utf-16"), "server.env_file: .env is not UTF-8"),
        (b"B_KEY=x", "A_KEY is not set; add it to .env"),
    ],
)
def test_a_problem_is_named(path, data, message):
    if data:
        path.with_name(".env").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        Config.from_file(path)


def test_commands_find_the_ledgers_password_there_and_need_no_other_secret(path):
    path.write_text(path.read_text() + 'server.ledger_password_env = "PASSWORD"')
    path.with_name(".env").write_text("PASSWORD=made-up")
    assert outline(str(path)).secrets == {"PASSWORD": "made-up"}


@pytest.mark.parametrize("name", ["~nobody-of-this-name/.env", "a\0b"])
def test_an_impossible_path_is_named(name):
    with pytest.raises(ConfigError, match=r"server\.env_file: .* cannot be read"):
        Config.from_dict({"server": {"env_file": name}, "providers": {"ollama": {}}})


@pytest.mark.parametrize("variable", ["AWS_REGION", "AWS_DEFAULT_REGION"])
def test_the_region_may_come_from_the_file_and_commands_need_none(path, variable):
    path.write_text('server.env_file = ".env"\nproviders.bedrock.aws_auth = true')
    assert list(outline(str(path)).providers) == ["bedrock"]
    path.with_name(".env").write_text(f"{variable}=eu-west-3")
    assert Config.from_file(path).providers["bedrock"].base_url == "https://bedrock-runtime.eu-west-3.amazonaws.com"


def test_under_serve_libraries_see_the_file_too(provider, serve, tmp_path):
    (tmp_path / ".env").write_text(f"http_proxy={provider.url}")
    table = {"format": "openai", "base_url": "http://provider.invalid/v1"}
    gateway = serve({"server": {"env_file": str(tmp_path / ".env")}, "providers": {"p": table}})
    assert ask(gateway.url, "openai").body
    assert provider.calls[0].headers["host"] == "provider.invalid"


def test_bare_serve_names_the_presets_that_fit_the_variables(tmp_path):
    env = dict.fromkeys(["OPENAI_API_KEY", "AZURE_OPENAI_API_KEY"], "made-up-0123456789")
    done = run_sseproxy("serve", folder=tmp_path, env=env)
    assert done.returncode == 2 and "made-up" not in done.stderr
    assert [line for line in done.stderr.splitlines() if "is set" in line] == [
        "OPENAI_API_KEY is set, which fits: sseproxy serve --provider openai",
        "AZURE_OPENAI_API_KEY is set, which fits: sseproxy serve --provider azure --upstream URL",
    ]


def test_serve_takes_on_cut_as_a_flag(provider, serve):
    frames = answers.stream("openai")
    provider.script("m", Reply(*frames.cut, RESET), Reply(*frames.cut, *frames.finish, *frames.terminator))
    flags = ["--upstream", provider.url, "--format", "openai", "--on-cut", "hold"]
    gateway = serve(arguments=["sseproxy", "serve", "--port", "0", *flags])
    assert_same(ask(gateway.url, "openai", stream=True).read(), answers.TEXT, usage=False)
