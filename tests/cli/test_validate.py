import pytest
from click.testing import CliRunner

from sseproxy.cli.main import main
from sseproxy.config.presets import presets

BASE = """
providers.p = {format = "openai", base_url = "http://127.0.0.1:1/v1"}
models = {fast = "p/small", "claude-*" = "p/*"}
"""


@pytest.fixture
def validate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("A_KEY", "made-up-0123456789")

    def validate(settings, *flags):
        (tmp_path / "sseproxy.toml").write_text(BASE + settings)
        return CliRunner().invoke(main, ["validate", *flags], catch_exceptions=False)

    return validate


def key(pattern):
    return f'keys.team = {{key_env = "A_KEY", models = ["{pattern}"]}}\n'


@pytest.mark.parametrize(
    "pattern", ["fast", "f*", "*", "claude-x", "claude-opus-*", "cl*", "*-mini", "p/any", "models/fast"]
)
def test_a_good_file_passes_and_nothing_is_written(validate, tmp_path, pattern):
    done = validate(key(pattern))
    assert (done.exit_code, done.output) == (0, "sseproxy.toml is valid.\n")
    assert [each.name for each in tmp_path.iterdir()] == ["sseproxy.toml"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (key("fsat"), "keys.team.models: 'fsat' matches no model; did you mean fast?"),
        (key("gpt-*"), "'gpt-*' matches no model"),
        (key("q/*"), "'q/*' matches no model"),
        ('providers.ollama.pricing = "opnai"', "providers.ollama.pricing: there are no list prices for 'opnai'; did"),
        ("prices.small = {input = 1, output = 1}", 'prices."small": matches no target'),
        ("server.prot = 1", "did you mean port?"),
        ('keys.team.key_env = "UNSET"', "UNSET is not set"),
        ('keys.team = {key_env = "A_KEY", expires = "soon"}', "keys.team.expires: write a day"),
        ('server.host = "0.0.0.0"', "is open to other machines"),
        ('server.ca_file = "none.pem"', "ca_file"),
        ('server.ledger = "none/ledger.db"', "cannot be written"),
        ('server.ledger = "http://127.0.0.1:1"', "server.ledger: write redis"),
    ],
)
def test_a_slip_is_named(validate, settings, message):
    done = validate(settings)
    assert done.exit_code == 1 and message in done.stderr and "sseproxy.toml: " in done.stderr


def test_every_slip_is_listed_and_file_only_needs_no_variable(validate):
    unset = 'providers.groq = {api_key_env = "UNSET", pricing = "grok?"}\n'
    assert len(validate(unset + key("fsat")).stderr.splitlines()) == 3
    assert validate('providers.groq.api_key_env = "UNSET"', "--file-only").exit_code == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('server.ledger_password_env = "UNSET"', "UNSET is not set"),
        ('server = {ledger_password_env = "A_KEY", env_file = "none.env"}', "none.env cannot be read"),
        ("providers.bedrock.aws_auth = true", "region: missing"),
    ],
)
def test_file_only_leaves_out_what_a_variable_gives(validate, settings, message):
    assert validate(settings, "--file-only").exit_code == 0
    assert message in validate(settings).stderr


def test_every_presets_vendor_has_list_prices(validate):
    lines = [f'providers.{name} = {{api_key_env = "A_KEY", base_url = "http://127.0.0.1:1"}}' for name in presets()]
    assert validate("\n".join(lines), "--file-only").stderr == ""
