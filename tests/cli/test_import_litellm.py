import json
import os
import re
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from sseproxy.cli.litellm.command import as_toml
from sseproxy.cli.litellm.vendors import VENDORS
from sseproxy.cli.main import main
from sseproxy.config.loading import outline
from tests.support.client import ask
from tests.support.provider import Reply

SAMPLE = Path(__file__).with_name("litellm.yaml").read_text(encoding="utf-8")


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """Takes YAML or its data. Whatever is printed must load, and must hold nothing that was typed in."""
    known = " ".join(f"{each.key} {each.keys} {each.addresses}" for each in VENDORS.values()).split()
    for name in list(os.environ):
        if name in known or re.match("AWS_|AZURE_|VERTEX|OPENAI_|(USE_)?LITELLM_", name):
            monkeypatch.delenv(name)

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


CLOUD = {"aws_region_name": "eu-west-1", "vertex_project": "atlas"}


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
    tables, notes = convert({"model_list": [deployment(model=f"{prefix}/gemini-x", **CLOUD)]})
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
        ("reasoning_effort: typed-in", "reasoning_effort: left out"),
        ("temperature: 3", "temperature: left out"),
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


def one(model, settings=None, **params):
    return {"model_list": [deployment(model=model, **params)], **(settings or {})}


def destination(tables):
    """The provider's table and the model of the only target."""
    ((name, _, model),) = (target.partition("/") for target in tables["models"]["m"])
    return tables["providers"][name] | {"model": model}


@pytest.mark.parametrize(
    ("prefix", "variable"), [(prefix, name) for prefix, each in VENDORS.items() for name in each.addresses.split()]
)
@pytest.mark.parametrize("in_file", [False, True])
def test_an_address_that_litellm_reads_unasked_is_used(convert, monkeypatch, prefix, variable, in_file):
    address = "https://own.openai.azure.com" + ("/v1beta" if prefix == "gemini" else "")
    monkeypatch.setenv(variable, "https://overridden.invalid" if in_file else address)
    variables = {"environment_variables": {variable: address}} if in_file else {}
    tables, _ = convert(one(f"{prefix}/gemini-x", variables, **CLOUD))
    assert destination(tables)["base_url"] == "https://own.openai.azure.com" + VENDORS[prefix].suffix


ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/abc"
AZURE = "https://r.openai.azure.com"
KEY = "typed-in-0123456789"


@pytest.mark.parametrize(
    ("source", "variables", "expected"),
    [
        (one("openai/x"), {"OPENAI_API_BASE": "http://a/v1"}, {"base_url": "http://a/v1", "preset": None}),
        (one("gpt-5"), {"OPENAI_API_BASE": "http://a", "OPENAI_BASE_URL": "http://b"}, {"base_url": "http://b"}),
        (one("openai/x", api_base="http://a"), {"OPENAI_BASE_URL": "http://b"}, {"base_url": "http://a"}),
        (one("anthropic/x"), {"ANTHROPIC_API_BASE": "http://a/v1/messages"}, {"base_url": "http://a"}),
        (one("ollama_chat/x"), {"OLLAMA_API_BASE": "http://a/api/chat"}, {"base_url": "http://a/v1"}),
        (
            one("groq/x", {"environment_variables": {"GROQ_API_BASE": "os.environ/OWN"}}),
            {"OWN": "http://a"},
            {"base_url": "http://a"},
        ),
        (
            one("groq/x", {"environment_variables": {"GROQ_API_BASE": "os.environ/NOT_SET"}}),
            {},
            {"base_url": "https://fill-this-in.invalid"},
        ),
        (one("gemini/x", api_base="http://a/google/v1beta/"), {}, {"base_url": "http://a/google"}),
        (one(f"bedrock/{ARN}"), {"AWS_REGION": "us-east-1"}, {"region": "eu-west-1", "model": ARN}),
        (one("bedrock/x", model_id=ARN), {}, {"region": "eu-west-1", "model": ARN}),
        (one("bedrock/converse/us-gov-west-1/x"), {}, {"region": "us-gov-west-1", "model": "x"}),
        (one("bedrock/eu-west-1/x", aws_region_name="eu-west-3"), {}, {"region": "eu-west-3", "model": "x"}),
        (one("bedrock/x"), {"AWS_REGION": "eu-west-1", "AWS_DEFAULT_REGION": "us-east-1"}, {"region": "eu-west-1"}),
        (one("bedrock/x"), {"AWS_REGION": "eu-west-1", "AWS_REGION_NAME": "eu-west-3"}, {"region": "eu-west-3"}),
        (one("bedrock/eu-west-1/x", aws_profile_name="team"), {}, {"aws_profile": "team", "aws_auth": True}),
        (
            one("bedrock/eu-west-1/x"),
            {"AWS_BEARER_TOKEN_BEDROCK": KEY},
            {"api_key_env": "AWS_BEARER_TOKEN_BEDROCK", "aws_auth": None},
        ),
        (
            one("azure/x", api_base=f"{AZURE}/openai/deployments/sales/chat/completions?api-version=1"),
            {},
            {"base_url": f"{AZURE}/openai/v1", "model": "sales"},
        ),
        (one("azure/x", api_base="http://a/openai/eu"), {}, {"base_url": "http://a/openai/eu/openai/v1"}),
        (one("azure/x", api_base=AZURE), {"AZURE_CLIENT_ID": "id"}, {"azure_auth": True, "api_key_env": None}),
        (one("azure_ai/claude-x", api_base=f"{AZURE}/anthropic/v1/messages"), {}, {"base_url": f"{AZURE}/anthropic"}),
        (
            one("vertex_ai/gemini-x", vertex_ai_project="p", vertex_ai_location="europe-west6"),
            {"VERTEXAI_LOCATION": "us-east5"},
            {"project": "p", "location": "europe-west6"},
        ),
        (
            one("claude-x@1", {"litellm_settings": {"vertex_project": "p", "vertex_location": "eu"}}),
            {},
            {"preset": "vertex", "project": "p", "location": "eu"},
        ),
        (one("hosted_vllm/x"), {"HOSTED_VLLM_API_KEY": KEY}, {"api_key_env": "HOSTED_VLLM_API_KEY"}),
        (one("hosted_vllm/x"), {}, {"api_key_env": None}),
        (one("gemini/x"), {"GEMINI_API_KEY": KEY, "GOOGLE_API_KEY": KEY}, {"api_key_env": "GOOGLE_API_KEY"}),
        (one("groq/x", api_key=""), {}, {"api_key_env": "GROQ_API_KEY"}),
        (one("groq/x", {"environment_variables": {"GROQ_API_KEY": "os.environ/OWN"}}), {}, {"api_key_env": "OWN"}),
        (
            one("groq/x", {"environment_variables": {"GROQ_API_KEY": KEY}}),
            {"GROQ_API_KEY": "another"},
            {"api_key_env": "GROQ_KEY_1"},
        ),
        (
            one("anthropic/x"),
            {"ANTHROPIC_AUTH_TOKEN": KEY},
            {"api_key_env": "ANTHROPIC_AUTH_TOKEN", "key_header": "authorization"},
        ),
        (one("gpt-5"), {"OPENAI_ORGANIZATION": "o"}, {"headers_env": {"OpenAI-Organization": "OPENAI_ORGANIZATION"}}),
        (one("fireworks_ai/x-fast"), {}, {"model": "accounts/fireworks/routers/x-fast"}),
        (one("openrouter/auto", custom_llm_provider="openrouter"), {}, {"model": "openrouter/auto"}),
        (
            one("groq/x", stream_timeout=5, timeout=60),
            {},
            {"first_output_timeout": 5, "idle_timeout": 5, "force_stream": True},
        ),
        (one("groq/x", {"router_settings": {"stream_timeout": 5}}, timeout=60), {}, {"first_output_timeout": 5}),
    ],
)
def test_requests_go_where_litellm_sends_them(convert, monkeypatch, source, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = destination(convert(source)[0])
    assert {name: found.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (one("vertex_ai/meta/llama-3.3-70b-instruct-maas", **CLOUD), "a path of its own"),
        (one("vertex_ai/mistral-large", **CLOUD), "a path of its own"),
        (one("vertex_ai/gemini-x", api_base="http://a/v1/endpoints/1", **CLOUD), "the model's own"),
        (one("vertex_ai/gemini-x"), "project is not known"),
        (one("vertex_ai/gemini-x", vertex_location="os.environ/NOT_SET", **CLOUD), "vertex_location is not known"),
        (one("bedrock/x"), "region is not known"),
        (one("bedrock/agent/A/B", **CLOUD), "a path of its own"),
        (
            one(
                "bedrock/x",
                {"environment_variables": {"AWS_BEDROCK_RUNTIME_ENDPOINT": "http://b"}},
                api_base="http://a",
                **CLOUD,
            ),
            "keep one",
        ),
        (one("gemini/x", api_base="http://a/google"), "/v1beta/models"),
        (one("azure_ai/x", api_base="https://x.eastus.models.ai.azure.com"), "not an Azure resource"),
        (one("text-completion-openai/x"), "is not known here"),
        (one("gpt-x", api_base="https://api.groq.com/openai/v1"), "by its address"),
        (one("openai/x", {"litellm_settings": {"api_base": "http://a"}}), "litellm_settings.api_base"),
        (one("ollama/x", {"litellm_settings": {"api_base": "http://a"}}, api_base="http://b"), "may be its address"),
        (one("openai/x", {"litellm_settings": {"openai_key": KEY}}), "may be its key"),
        (one("groq/x", {"router_settings": {"default_litellm_params": {"api_base": "http://a"}}}), "changes where"),
        (one("groq/x", {"environment_variables": {"USE_LITELLM_PROXY": "True"}}), "changes where"),
        (one("groq/x", mock_response="Hello"), "changes where"),
        (
            one(
                "anthropic/x",
                {"environment_variables": {"LITELLM_ANTHROPIC_DISABLE_URL_SUFFIX": True}},
                api_base="http://a",
            ),
            "adds nothing",
        ),
        ({"model_list": [deployment("claude-*", "anthropic/*")]}, "only for the whole name"),
    ],
)
def test_a_deployment_whose_meaning_is_not_certain_is_left_out(convert, source, reason):
    tables, notes = convert(source)
    assert tables == {} and re.search(f"LEFT OUT: .*{reason}", notes)


def test_a_name_that_is_left_out_does_not_fall_to_a_pattern(convert):
    models = [deployment("private", "sagemaker/x"), deployment("m"), deployment("*", "openai/*")]
    tables, notes = convert({"model_list": models, "router_settings": {"fallbacks": [{"m": ["private"]}]}})
    assert tables["models"] == {"m": ["groq/llama", "left-out/model"], "private": ["left-out/model"], "*": ["openai/*"]}
    assert tables["providers"]["left-out"]["base_url"].endswith(".invalid")
    assert "*: a name that begins with groq/" in notes


def test_the_variables_that_were_looked_for_are_named(convert):
    assert "OPENAI_BASE_URL, OPENAI_API_BASE: not set here" in convert(one("openai/x"))[1]


def test_the_master_key_may_be_in_its_variable(convert, monkeypatch):
    monkeypatch.setenv("LITELLM_MASTER_KEY", KEY)
    assert convert(one("groq/x"))[0]["keys"] == {"master": {"key_env": "LITELLM_MASTER_KEY", "admin": True}}


@pytest.mark.parametrize("variable", ["OWN", "ANOTHER_TOKEN"])
def test_a_variables_key_inside_an_address_is_replaced_and_reported(convert, monkeypatch, variable):
    monkeypatch.setenv(variable, KEY)
    monkeypatch.setenv("GROQ_API_BASE", f"http://a/{KEY}")
    tables, notes = convert(one("groq/x", api_key="os.environ/OWN"))
    assert destination(tables)["base_url"] == f"http://a/{variable}" and "holds a key" in notes


def test_includes_nest_and_each_is_read_once(convert, tmp_path):
    (tmp_path / "sub").mkdir()
    includes = {"sub/a": ["b.yaml", "c.yaml", "../config.yaml"], "sub/b": ["a.yaml"], "b": [], "c": []}
    for name, more in includes.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"include": more, "model_list": [deployment(name)]}))
    assert list(convert(one("groq/x", {"include": ["sub/a.yaml"]}))[0]["models"]) == ["m", "sub/a", "sub/b", "c"]


def test_defaults_that_all_deployments_agree_on_become_the_names(convert):
    models = [
        deployment(reasoning_effort="low", temperature=0, max_tokens=100),
        deployment(reasoning_effort="high", temperature=0, max_completion_tokens=100),
        deployment("spare", "groq/spare", reasoning_effort="low"),
    ]
    router = {"model_group_alias": {"alias": "spare"}, "fallbacks": [{"m": ["spare"]}]}
    tables, notes = convert({"model_list": models, "router_settings": router})
    assert tables["models"]["m"] == {
        "targets": ["groq/llama", "groq/spare"],
        "temperature": 0,
        "max_output_tokens": 100,
    }
    assert tables["models"]["alias"] == {"targets": ["groq/spare"], "reasoning_effort": "low"}
    assert "m: its default reasoning_effort is left out" in notes
    assert "m: its fallbacks get this name's default temperature" in notes


def test_patterns_keep_their_order_when_one_is_a_table(convert):
    tables, _ = convert({"model_list": [deployment("*"), deployment("a-*", temperature=1)]})
    assert list(tables["models"]) == ["a-*", "*"]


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
