"""Configuration files, presets and the flags of `serve`."""

import re
import socket

import pytest

from sseproxy import Config, ConfigError
from sseproxy.config.presets import presets
from sseproxy.config.schema import ClientKey, Price, Provider, Server
from tests.support import answers
from tests.support.client import ask
from tests.support.environment import ROOT
from tests.support.reader import assert_same
from tests.support.serve import run_sseproxy

LOCAL = '[providers.local]\nformat = "openai"\nbase_url = "http://127.0.0.1:1/v1"\n'
SECRET = "sk-made-up-0123456789abcdef"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("A_KEY", SECRET)

    def load(text):
        path = tmp_path / "sseproxy.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Config.from_file(path)

    return load


def test_a_file_from_a_windows_editor_is_the_same(load):
    text = f'# Zürich\n{LOCAL}[models]\n"é-*" = ["local/*"]\n'
    assert load("\ufeff" + text.replace("\n", "\r\n")) == load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "providers: none is defined; add"),
        ("[server", "is not valid TOML"),
        (LOCAL.encode("utf-16"), "save it as UTF-8"),
        (LOCAL + "[sever]", "sever: unknown key; did you mean server?"),
        (LOCAL + "[server]\nprot = 1", "server.prot: unknown key; did you mean port?"),
        (LOCAL + '[server]\nport = "80"', "server.port: expected a whole number, got text in quotes"),
        (LOCAL + "[server]\nkeepalive = 0", "server.keepalive: expected a number > 0"),
        (LOCAL + "[server]\nkeepalive = nan", "server.keepalive: expected a number"),
        ("server = 1\n" + LOCAL, "server: must be a table"),
        ('[providers.x]\nformat = "openai"', "providers.x.base_url: missing"),
        (LOCAL.replace('"openai"', '"claude"'), "providers.local.format: 'claude' is unknown; use one of openai"),
        (LOCAL.replace("http://", ""), "providers.local.base_url: write http(s)://"),
        (LOCAL.replace("//", f"//user:{SECRET}@"), "providers.local.base_url: write"),
        (LOCAL + f'api_key = "{SECRET}"', "providers.local.api_key: unknown key; did you mean api_key_env?"),
        (LOCAL + f'api_key_env = "{SECRET}"', "api_key_env: must name an environment variable"),
        (LOCAL + 'api_key_env = ["A_KEY", "UNSET"]', "providers.local.api_key_env: UNSET is not set; export it"),
        (LOCAL + 'headers = {a = "b\\nc: d"}', "providers.local.headers: 'a' needs"),
        (LOCAL + 'headers_env = {"a b" = "A_KEY"}', "providers.local.headers_env: 'a b' is not"),
        (LOCAL + f'key_header = "Bearer {SECRET}"', "providers.local.key_header: write a header's name"),
        (LOCAL + 'preset = "opnai"', "providers.local.preset: 'opnai' is unknown"),
        ("[providers.deepseek]", 'providers.deepseek.api_key_env: missing; add api_key_env = "DEEPSEEK_API_KEY"'),
        (LOCAL + '[models]\nfast = ["other/m"]', "models.fast: write 'other/m' as provider/model, with one of local"),
        (LOCAL + "[models]\nfast = []", "models.fast: expected a list"),
        (LOCAL + '[models]\ngpt-4.1 = ["local/m"]', "put a name that holds a dot in quotes"),
        (LOCAL + '[keys]\na.key_env = "A_KEY"\nb.key_env = "A_KEY"', "keys.b.key_env: the same key as keys.a"),
    ],
)
def test_a_mistake_is_one_line_with_the_file_the_key_and_the_fix(load, text, message):
    with pytest.raises(ConfigError, match=r"\A.*sseproxy\.toml: .*\Z") as caught:
        load(text)
    assert message in str(caught.value)
    assert SECRET not in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"none\.toml: cannot be read"):
        Config.from_file(tmp_path / "none.toml")


def test_a_path_is_not_taken_for_the_tables():
    with pytest.raises(ConfigError, match="must be a dict, not str"):
        Config.from_dict("sseproxy.toml")


def test_a_key_is_checked_and_never_shown(load, monkeypatch):
    assert SECRET not in repr(load(LOCAL + 'api_key_env = "A_KEY"'))
    monkeypatch.setenv("A_KEY", f"{SECRET}\nx: y")
    with pytest.raises(ConfigError, match="A_KEY holds a line break") as caught:
        load(LOCAL + 'api_key_env = "A_KEY"')
    assert SECRET not in str(caught.value)


def test_no_key_is_picked_up_unasked(load, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    assert load('[providers.openai]\nbase_url = "http://127.0.0.1:1/v1"').secrets == {}


@pytest.mark.parametrize("name", presets())
def test_every_preset_loads_and_gives_way(load, name):
    config = load(f'[providers.{name}]\napi_key_env = "A_KEY"\nbase_url = "http://127.0.0.1:1"')
    assert config.providers[name].format == presets()[name]["format"]
    assert config.providers[name].base_url == "http://127.0.0.1:1"


def test_the_manual_has_every_key_and_preset():
    manual = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    names = {name for table in (Server, Provider, ClientKey, Price) for name in table.__struct_fields__}
    assert (names | presets().keys()) - set(re.findall(r"`([\w-]+)`", manual)) == set()


def test_serve_with_no_file(provider, serve):
    flags = ["--upstream", provider.url, "--format", "anthropic"]
    gateway = serve(arguments=["sseproxy", "serve", "--port", "0", *flags])
    assert_same(ask(gateway.url, "gemini", "any-name", stream=True).read(), answers.TEXT)
    assert provider.calls[0].model == "any-name"
    assert "ending=clean" in gateway.wait_for_log("model=any-name")


def test_serve_with_a_preset_reads_its_key_variable(provider, serve):
    flags = ["--provider", "groq", "--upstream", provider.url]
    gateway = serve(arguments=["sseproxy", "serve", "--port", "0", *flags], env={"GROQ_API_KEY": SECRET})
    assert ask(gateway.url, "openai").status == 200
    assert provider.calls[0].headers["authorization"] == f"Bearer {SECRET}"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --config FILE"),
        ("--upstream http://127.0.0.1:1", "with --format"),
        ("--provider groq", "GROQ_API_KEY is not set"),
        ("--provider azure", "add --upstream"),
        ("--config none.toml", "none.toml: cannot be read"),
        ("--provider ollama --port {taken}", "cannot listen on"),
    ],
)
def test_serve_says_why_it_does_not_start(tmp_path, flags, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run_sseproxy("serve", *flags.format(taken=taken.getsockname()[1]).split(), folder=tmp_path)
    assert done.returncode != 0
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("name", ["user:ada", "(program)"])
def test_a_key_cannot_take_another_kind_of_owners_name(name):
    with pytest.raises(ConfigError, match="choose another"):
        Config.from_dict({"providers": {"ollama": {}}, "keys": {name: {"key_env": "TEAM_KEY"}}})


def test_a_webhook_that_is_no_address_stops_the_start_and_is_not_repeated(monkeypatch):
    monkeypatch.setenv("HOOK", "hooks.invalid/T0/secret")
    with pytest.raises(ConfigError, match="HOOK must hold") as raised:
        Config.from_dict({"providers": {"ollama": {}}, "server": {"alert_webhook_env": "HOOK"}})
    assert "secret" not in str(raised.value)
