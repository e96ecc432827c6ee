"""Converts one deployment's `litellm_params` into a [providers] table."""

import re
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from sseproxy.cli.litellm.reader import REFERENCE, Section
from sseproxy.config.presets import presets
from sseproxy.core.jsontext import Json, present

# LiteLLM knows these families without a prefix.
_UNPREFIXED = {
    "openai": r"gpt-|chatgpt-|o\d|ft:gpt|text-embedding-(3|ada)|dall-e|whisper-|tts-|(omni|text)-moderation",
    "anthropic": r"claude-",
    "vertex_ai": r"gemini-",
    "bedrock": r"((us|eu|apac|global)\.)?(anthropic|amazon|meta|mistral|cohere)\.",
}

UNKNOWN_ADDRESS = "https://fill-this-in.invalid"
MAX_BODY_VALUES = 200  # YAML's aliases can make a short file stand for billions

_AZURE = ("azure", "foundry")
_NO_KEY = re.compile(
    r"|none|null|empty|dummy|fake(-key)?|anything|ollama|lm-studio|not?[-_ ]?(needed|required|key)", re.I
)
_PLAIN_HEADER = re.compile(r"anthropic-(beta|version)|openai-(beta|project)|http-referer|x-title|user-agent", re.I)
_SECRET_NAME = re.compile(r"(key|secret|token|password|authorization|credentials?)$", re.I)
_ROUTE = re.compile(r"/(chat/completions|completions|embeddings|responses|v1/messages)$")


class Vendor(NamedTuple):
    """What a prefix of LiteLLM's model names stands for."""

    name: str  # of our preset, if there is one
    key: str | None = None  # the variable that LiteLLM reads if no key is given
    base_url: str | None = None  # for one that speaks OpenAI's format and has no preset
    pricing: str | None = None
    suffix: str = ""  # what our base URL has after LiteLLM's
    base_variable: str | None = None  # where LiteLLM finds an address that each user has for themselves
    cloud: Literal["google", "aws"] | None = None  # whose login and region it needs
    own_host: str | None = None  # any other host is a compatible server, without this vendor's quirks and prices
    path_tail: str | None = None  # a pattern for the end of LiteLLM's address that our base URL does not have


COMPATIBLE = Vendor("compatible")
_OPENAI = Vendor("openai", "OPENAI_API_KEY", own_host="api.openai.com")
_FOUNDRY = Vendor("foundry", "AZURE_AI_API_KEY", suffix="/anthropic", base_variable="AZURE_AI_API_BASE")
_OLLAMA = Vendor("ollama", suffix="/v1")

VENDORS = {
    "openai": _OPENAI,
    "text-completion-openai": _OPENAI,
    "openai/responses": Vendor("openai-responses", "OPENAI_API_KEY"),
    "anthropic": Vendor("anthropic", "ANTHROPIC_API_KEY"),
    "gemini": Vendor("gemini", "GEMINI_API_KEY", path_tail="/v1(beta|alpha)?$"),
    "vertex_ai": Vendor("vertex", cloud="google"),
    "vertex_ai_beta": Vendor("vertex", cloud="google"),
    "bedrock": Vendor("bedrock", cloud="aws"),
    "bedrock/converse": Vendor("bedrock", cloud="aws"),
    "bedrock/invoke": Vendor("bedrock", cloud="aws"),
    "azure": Vendor("azure", "AZURE_API_KEY", suffix="/openai/v1", base_variable="AZURE_API_BASE"),
    "azure_ai": Vendor("azure", "AZURE_AI_API_KEY", suffix="/openai/v1", base_variable="AZURE_AI_API_BASE"),
    "deepseek": Vendor("deepseek", "DEEPSEEK_API_KEY"),
    "openrouter": Vendor("openrouter", "OPENROUTER_API_KEY"),
    "groq": Vendor("groq", "GROQ_API_KEY"),
    "mistral": Vendor("mistral", "MISTRAL_API_KEY", suffix="/v1"),
    "xai": Vendor("xai", "XAI_API_KEY"),
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
    "hosted_vllm": Vendor("vllm", base_variable="HOSTED_VLLM_API_BASE"),
    "lm_studio": Vendor("lm-studio", base_variable="LM_STUDIO_API_BASE"),
    "litellm_proxy": Vendor("litellm", "LITELLM_PROXY_API_KEY", base_variable="LITELLM_PROXY_API_BASE"),
    "openai_like": Vendor("compatible", base_variable="OPENAI_LIKE_API_BASE"),
    "custom_openai": Vendor("compatible", "OPENAI_API_KEY", base_variable="OPENAI_API_BASE"),
    "together_ai": Vendor("together", "TOGETHERAI_API_KEY", "https://api.together.xyz/v1", "together"),
    "fireworks_ai": Vendor("fireworks", "FIREWORKS_AI_API_KEY", "https://api.fireworks.ai/inference/v1", "fireworks"),
    "cerebras": Vendor("cerebras", "CEREBRAS_API_KEY", "https://api.cerebras.ai/v1", "cerebras"),
    "perplexity": Vendor("perplexity", "PERPLEXITYAI_API_KEY", "https://api.perplexity.ai", "perplexity"),
    "moonshot": Vendor("moonshot", "MOONSHOT_API_KEY", "https://api.moonshot.ai/v1", "moonshotai"),
    "deepinfra": Vendor("deepinfra", "DEEPINFRA_API_KEY", "https://api.deepinfra.com/v1/openai"),
    "sambanova": Vendor("sambanova", "SAMBANOVA_API_KEY", "https://api.sambanova.ai/v1"),
    "nvidia_nim": Vendor("nvidia", "NVIDIA_NIM_API_KEY", "https://integrate.api.nvidia.com/v1"),
}


def vendor_of(model: str, named: str | None) -> tuple[Vendor | None, str]:
    """Returns the vendor and its own name for the model. `named` is LiteLLM's `custom_llm_provider`."""
    if named and not model.startswith(f"{named}/"):
        model = f"{named}/{model}"
    prefix = max((each for each in VENDORS if model.startswith(f"{each}/")), key=len, default=None)
    if prefix is None:
        return next((VENDORS[name] for name, start in _UNPREFIXED.items() if re.match(start, model)), None), model
    model = model.removeprefix(f"{prefix}/")
    if prefix == "azure_ai" and "claude" in model:
        return _FOUNDRY, model
    if prefix == "azure":
        model = re.sub("^(responses|o_series|gpt5_series)/", "", model)  # these only choose LiteLLM's own code
    if prefix == "fireworks_ai" and not model.startswith(("accounts/", "*")):
        model = f"accounts/fireworks/models/{model}"
    return VENDORS[prefix], model


def provider_table(vendor: Vendor, params: Section) -> tuple[str, Json]:
    """Returns a suggested name for the provider, and its table."""
    address, key = _address(vendor, params), params.secret("api_key")
    if key is None and vendor.key and not _signs_in_to_azure(vendor, params):
        key = REFERENCE + vendor.key
    if vendor.own_host and address and urlsplit(address).hostname != vendor.own_host:
        vendor = COMPATIBLE
    table: Json
    if vendor.name in presets():
        table = present(preset=vendor.name, base_url=address)
    else:
        table = present(format="openai", base_url=address or vendor.base_url, pricing=vendor.pricing)
    if key and not _NO_KEY.fullmatch(key):
        table["api_key_env"] = params.reader.variable_for(key, f"{vendor.name}_key", params.at("api_key"))
    elif "key_variable" in presets().get(vendor.name, {}) and vendor.key and key is not None:
        table["api_key_env"] = []
    table |= _cloud(vendor, params, has_key="api_key_env" in table)
    return vendor.name, table | timeouts(params, "timeout") | _headers(params) | _extra_body(params)


def timeouts(section: Section, whole: str) -> Json:
    """LiteLLM's timeout for a whole answer limits the wait for first output, and `stream_timeout` each silence."""
    first, idle = section.number(whole, 1e6), section.number("stream_timeout", 1e6)
    return present(first_output_timeout=first or None, idle_timeout=idle or None)


def _address(vendor: Vendor, params: Section) -> str | None:
    name = next((each for each in ("base_url", "aws_bedrock_runtime_endpoint") if each in params.values), "api_base")
    if params.values.get(name) is None and vendor.base_variable:
        params.values[name] = REFERENCE + vendor.base_variable
    if params.values.get(name) is None:
        return None
    if not (text := params.text(name)):
        return UNKNOWN_ADDRESS + vendor.suffix
    found = re.fullmatch(r"(https?://)([^/]*@)?([\w.:\[\]-]+)(/[!\"$->@-~]*)?([?#].*)?", text, re.ASCII)
    if not found:
        params.note(name, "is not an http(s) address; fill base_url in")
        return UNKNOWN_ADDRESS + vendor.suffix
    scheme, login, host, path, query = found.groups("")
    if login or query:
        params.note(name, "its login or query is left out, since it may hold a secret; see `headers_env`")
    path = _ROUTE.sub("", path.rstrip("/"))
    if vendor.name in _AZURE:
        path = re.sub("/(openai|models|anthropic)(/.*)?$", "", path)
    elif vendor.path_tail:
        path = re.sub(vendor.path_tail, "", path)
    return scheme + host + path.removesuffix(vendor.suffix) + vendor.suffix


def _signs_in_to_azure(vendor: Vendor, params: Section) -> bool:
    return vendor.name in _AZURE and bool(params.values.keys() & {"azure_ad_token", "tenant_id", "client_id"})


def _cloud(vendor: Vendor, params: Section, *, has_key: bool) -> Json:
    login = None if has_key else True
    if vendor.name in _AZURE:
        return present(azure_auth=login)
    if vendor.cloud == "google":
        if not (project := _setting(params, "vertex_project", "VERTEXAI_PROJECT")):
            params.note("vertex_project", "is not known; add `project` to its provider")
        location = _setting(params, "vertex_location", "VERTEXAI_LOCATION") or "us-central1"  # LiteLLM's default
        return present(google_auth=login, project=project, location=location)
    if vendor.cloud == "aws":
        for name in ("aws_access_key_id", "aws_secret_access_key", "aws_session_token"):
            if params.values.get(name) == REFERENCE + name.upper():  # where botocore looks by itself
                del params.values[name]
        if not (region := _setting(params, "aws_region_name", "AWS_REGION_NAME")):
            params.note("aws_region_name", "is not known, so us-west-2 is filled in, as LiteLLM would")
        return present(aws_auth=login, region=region or "us-west-2")
    return {}


def _setting(params: Section, name: str, variable: str) -> str | None:
    params.values.setdefault(name, REFERENCE + variable)
    return params.text(name)


def _headers(params: Section) -> Json:
    """Any header but a few known ones may hold a secret."""
    given = (params.take("headers", dict, "a mapping") or {}) | (params.take("extra_headers", dict, "a mapping") or {})
    if organization := params.secret("organization"):
        given["OpenAI-Organization"] = organization
    plain, secret, place = {}, {}, params.at("extra_headers")
    for name, value in given.items():
        if not (re.fullmatch(r"[\w-]+", str(name), re.ASCII) and isinstance(value, str | int | float)):
            params.reader.note(place, "a header whose name or value HTTP does not allow is left out")
        elif (_PLAIN_HEADER.fullmatch(str(name)) or value == organization) and not str(value).startswith(REFERENCE):
            plain[str(name)] = str(value)
        else:
            secret[str(name)] = params.reader.variable_for(str(value), f"header_{name}", f"{place}.{name}")
    return present(headers=plain or None, headers_env=secret or None)


def _extra_body(params: Section) -> Json:
    if not (body := params.take("extra_body", dict, "a mapping")):
        return {}
    if not _is_plain(body):
        params.note("extra_body", "not copied, since it may hold a secret or a value that TOML lacks; copy it by hand")
        return {}
    return {"extra_body": body}


def _is_plain(body: Any) -> bool:
    waiting = [body]
    for _ in range(MAX_BODY_VALUES):
        if not waiting:
            return True
        value = waiting.pop()
        if isinstance(value, dict):
            if not all(isinstance(name, str) and not _SECRET_NAME.search(name) for name in value):
                return False
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
        elif not isinstance(value, str | int | float) or str(value).startswith((REFERENCE, "sk-", "Bearer ")):
            return False
    return False
