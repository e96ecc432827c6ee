import json
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from sseproxy.cli.litellm.command import as_toml
from sseproxy.cli.litellm.providers import VENDORS
from sseproxy.cli.main import main
from sseproxy.config.loading import outline
from tests.support.client import ask
from tests.support.provider import Reply

SAMPLE = Path(__file__).with_name("litellm.yaml").read_text(encoding="utf-8")


@pytest.fixture
def convert(tmp_path):
    """Takes YAML or its data. Whatever is printed must load, and must hold nothing that was typed in."""

    def convert(source):
        text = source if isinstance(source, str | bytes) else json.dumps(source)
        (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        done = CliRunner().invoke(main, ["import-litellm", str(tmp_path / "config.yaml")], catch_exceptions=False)
        assert "typed-in" not in done.output
        if done.exit_code == 0:
            (tmp_path / "out.toml").write_bytes(done.stdout_bytes)
            outline(str(tmp_path / "out.toml"))
        return tomllib.loads(done.stdout), done.stderr

    return convert


def deployment(name="m", model="groq/llama", **params):
    return {"model_name": name, "litellm_params": {"model": model, **params}}


def test_a_teams_file(convert):
    tables, _ = convert(SAMPLE)
    smart = {
        "targets": ["azure/gpt-east", "azure-2/gpt-west", "deepseek/deepseek-chat", "openai/nowhere", "groq/llama"],
        "weights": [300, 100, 0, 0, 0],
        "overflow": ["vertex/gemini-2.5-pro"],
    }
    assert tables["models"]["smart"] == tables["models"]["gpt-4"] == smart
    assert tables["models"]["claude-sonnet-4.5"] == [
        "anthropic/claude-sonnet-4-5",
        "bedrock/us.anthropic.claude-sonnet-4-5",
    ]
    assert list(tables["models"].items())[-2:] == [("claude-*", ["anthropic/*"]), ("*", ["openai/*"])]
    providers = tables["providers"]
    assert providers["azure-2"] == {
        "preset": "azure",
        "base_url": "https://west.openai.azure.com/openai/v1",
        "api_key_env": "AZURE_WEST",
        "first_output_timeout": 45,
    }
    assert providers["bedrock"] == {"preset": "bedrock", "aws_auth": True, "region": "us-east-1"}
    assert providers["vertex"] == {
        "preset": "vertex",
        "google_auth": True,
        "project": "atlas",
        "location": "europe-west6",
    }
    assert providers["compatible"] == {
        "format": "openai",
        "base_url": "http://127.0.0.1:8000/v1",
        "headers": {"X-Title": "Atlas"},
        "headers_env": {"X-Gate": "HEADER_X_GATE_1"},
        "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
    }
    assert tables["prices"] == {"compatible/org/qwen3": {"input": 0.1, "output": 0.4}}
    assert tables["keys"] == {"master": {"key_env": "MASTER_KEY_1", "admin": True}}
    assert tables["server"] == {"first_output_timeout": 600, "log_format": "json"}


def test_all_that_is_left_out_is_named(convert):
    _, notes = convert(SAMPLE)
    names = (
        "rpm api_version aws_secret_access_key temperature mode sagemaker routing_strategy redis_password drop_params"
    )
    more = "langfuse database_url guardrails LANGFUSE_SECRET_KEY DEEPSEEK_KEY_1 MASTER_KEY_1 HEADER_X_GATE_1"
    assert [name for name in f"{names} {more}".split() if name not in notes] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_the_same(convert, encoding):
    assert convert(SAMPLE.replace("\n", "\r\n").encode(encoding)) == convert(SAMPLE)


def test_the_result_serves_and_falls_back(convert, provider, serve):
    provider.script("first", Reply(status=500))
    models = [
        deployment("m", "openai/first", api_base=f"{provider.url}/v1", api_key="os.environ/A_KEY"),
        deployment("spare", "anthropic/second", api_base=f"{provider.url}/v1/messages"),
    ]
    tables, _ = convert({"model_list": models, "litellm_settings": {"default_fallbacks": ["spare"]}})
    assert ask(serve(tables).url, "openai").status == 200
    assert [call.path for call in provider.calls] == ["/v1/chat/completions", "/v1/messages"]


@pytest.mark.parametrize("prefix", VENDORS)
def test_every_vendor_gives_a_provider(convert, prefix):
    tables, notes = convert({"model_list": [deployment(model=f"{prefix}/x")]})
    assert len(tables["providers"]) == 1 and "LEFT OUT" not in notes


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ([{}, {}], [1, 1]),
        ([{"weight": 3, "rpm": 1}, {"weight": 1, "rpm": 9}], [3, 1]),
        ([{"tpm": 10}, {"tpm": 30}, {}], [10, 30, 0]),
        ([{"order": 1}, {"order": 1}, {"order": 2, "weight": 5}], [1, 1, 0]),
    ],
)
def test_shares(convert, shares, expected):
    tables, _ = convert({"model_list": [deployment(model=f"groq/{n}", **each) for n, each in enumerate(shares)]})
    assert tables["models"]["m"]["weights"] == expected


def test_an_address_from_a_variable_is_filled_in_or_marked(convert, monkeypatch):
    source = {"model_list": [deployment(model="azure/x")]}
    tables, notes = convert(source)
    assert "fill-this-in" in tables["providers"]["azure"]["base_url"] and "AZURE_API_BASE is not set" in notes
    monkeypatch.setenv("AZURE_API_BASE", "https://own.invalid/")
    assert convert(source)[0]["providers"]["azure"]["base_url"] == "https://own.invalid/openai/v1"


def test_included_files_add_their_models(convert, tmp_path):
    (tmp_path / "more.yaml").write_text(json.dumps({"model_list": [deployment("more")]}))
    assert list(convert({"include": ["more.yaml"], "model_list": [deployment()]})[0]["models"]) == ["m", "more"]


@pytest.mark.parametrize(
    ("params", "note"),
    [
        ("api_base: 'https://user:typed-in@host.invalid/v1?key=typed-in'", "its login or query is left out"),
        ("api_base: 'https://host.invalid/sk-typed-in-0123456789', api_key: sk-typed-in-0123456789", "GROQ_KEY_1"),
        ("api_base: sk-typed-in", "is not an http(s) address"),
        ("api_key:sk-typed-in", "api_key...: has no"),
        ("api_key: os.environ/sk-typed-in", "GROQ_KEY_1"),
        ("api_key: [sk-typed-in]", "api_key: left out"),
        ("api_key: *typed-in", "is not valid YAML at line 1"),
        ("api_key: !typed-in x", "is not valid YAML at line 1"),
        ("api_key: 'sk-typed-in", "is not valid YAML"),
        ("extra_headers: {Authorization: Bearer typed-in}", "HEADER_AUTHORIZATION_1"),
        ("extra_body: {vendor: {api_key: typed-in}}", "extra_body: not copied"),
        ("extra_body: &loop {again: *loop}", "extra_body: not copied"),
        ("weight: heavy", "weight: left out"),
        ("timeout: 2020-13-45", "impossible date"),
    ],
)
def test_an_odd_deployment_is_reported_without_its_secret(convert, params, note):
    assert note in convert(f"model_list: [{{model_name: m, litellm_params: {{model: groq/x, {params}}}}}]")[1]


@pytest.mark.parametrize(
    ("source", "note"),
    [
        ("", "is not a LiteLLM configuration"),
        (b"a: \xfc", "save it as UTF-8"),
        ("[" * 5000, "nested too deeply"),
        ("model_list: {a: 1}", "model_list: left out"),
        ("model_list: [1, null]", "nothing under model_list"),
        ("include: [[a]]", "include: must list"),
        ("include: [none.yaml]", "include: none.yaml cannot be read"),
        ({"model_list": [deployment("a-*", "groq/b-*")]}, "only for the whole name"),
        ({"model_list": [deployment()], "router_settings": {"fallbacks": [{"m": ["x"]}]}}, "'x' is left out"),
        ({"model_list": [deployment()], "router_settings": {"fallbacks": ["m"]}}, "not of the form"),
        ({"model_list": [deployment()], "router_settings": {"model_group_alias": {"a": "x"}}}, "'a' is left out"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_odd_file_is_reported(convert, source, note):
    assert note in convert(source)[1]


VALUES = st.recursive(
    st.text() | st.booleans() | st.integers() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.text(), VALUES)
def test_any_name_and_value_survives_as_toml(name, value):
    tables = {"models": {name: value}, "providers": {name: {name: value}}}
    assert tomllib.loads(as_toml(tables)) == tables
