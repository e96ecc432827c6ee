"""What each prefix of LiteLLM's model names stands for, and the variables that LiteLLM 1.115 reads for it."""

import re
from typing import Literal, NamedTuple

from sseproxy.core.errors import ConfigError


class Vendor(NamedTuple):
    """A list of variables is separated by spaces, and the first one that is set counts."""

    name: str  # of our preset, if there is one
    key: str | None = None  # the usual variable for its key, if it needs one
    addresses: str = ""  # the variables that replace its address
    keys: str = ""  # the variables for its key, if there are others than the usual one
    base_url: str | None = None  # for one that speaks OpenAI's format and has no preset
    pricing: str | None = None
    suffix: str = ""  # what our base URL has after LiteLLM's
    needs_address: bool = False  # each user has their own
    models: str = ".*"  # LiteLLM asks any other model at a path that we do not have
    cloud: Literal["google", "aws"] | None = None  # whose login and region it needs
    own_host: str | None = None  # any other host is a compatible server, without this vendor's quirks and prices
    version: str = ""  # the end of LiteLLM's address, which our endpoint adds by itself
    whole_address: str | None = None  # the variable that makes LiteLLM add no path to the address
    token: str | None = None  # a variable whose key is sent as a bearer token


COMPATIBLE = Vendor("compatible")

_OPENAI = Vendor("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL OPENAI_API_BASE", own_host="api.openai.com")
_OLLAMA = Vendor("ollama", None, "OLLAMA_API_BASE", "OLLAMA_API_KEY", suffix="/v1")
_VERTEX = Vendor(
    "vertex", None, "VERTEXAI_API_BASE", cloud="google", models=r"(gemini|claude|text-.*embedding)[^/]*|\*"
)
_BEDROCK = Vendor(
    "bedrock", None, "AWS_BEDROCK_RUNTIME_ENDPOINT", "AWS_BEARER_TOKEN_BEDROCK", cloud="aws", models="arn:.*|[^/]*"
)
_AZURE = Vendor("azure", suffix="/openai/v1", needs_address=True, models="[^/]*")
_AZURE_AI = _AZURE._replace(key="AZURE_AI_API_KEY", addresses="AZURE_AI_API_BASE")

VENDORS = {
    "openai": _OPENAI,
    "openai/responses": _OPENAI._replace(name="openai-responses", own_host=None),
    "custom_openai": _OPENAI._replace(name="compatible", needs_address=True),
    "anthropic": Vendor(
        "anthropic",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_API_BASE ANTHROPIC_BASE_URL",
        "ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN",
        whole_address="LITELLM_ANTHROPIC_DISABLE_URL_SUFFIX",
        token="ANTHROPIC_AUTH_TOKEN",
    ),
    "gemini": Vendor(
        "gemini", "GEMINI_API_KEY", "GEMINI_API_BASE", "GOOGLE_API_KEY GEMINI_API_KEY PALM_API_KEY", version="/v1beta"
    ),
    "vertex_ai": _VERTEX,
    "vertex_ai_beta": _VERTEX._replace(addresses="GEMINI_API_BASE"),
    "bedrock": _BEDROCK,
    "bedrock/converse": _BEDROCK,
    "bedrock/invoke": _BEDROCK,
    "azure": _AZURE._replace(
        key="AZURE_API_KEY", addresses="AZURE_API_BASE", keys="AZURE_OPENAI_API_KEY AZURE_API_KEY"
    ),
    "azure_ai": _AZURE_AI,
    "deepseek": Vendor("deepseek", "DEEPSEEK_API_KEY", "DEEPSEEK_API_BASE"),
    "openrouter": Vendor("openrouter", "OPENROUTER_API_KEY", "OPENROUTER_API_BASE", "OPENROUTER_API_KEY OR_API_KEY"),
    "groq": Vendor("groq", "GROQ_API_KEY", "GROQ_API_BASE"),
    "mistral": Vendor(
        "mistral", "MISTRAL_API_KEY", "MISTRAL_AZURE_API_BASE", "MISTRAL_AZURE_API_KEY MISTRAL_API_KEY", suffix="/v1"
    ),
    "xai": Vendor("xai", "XAI_API_KEY", "XAI_API_BASE"),
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
    "hosted_vllm": Vendor("vllm", None, "HOSTED_VLLM_API_BASE", "HOSTED_VLLM_API_KEY", needs_address=True),
    "lm_studio": Vendor("lm-studio", None, "LM_STUDIO_API_BASE", "LM_STUDIO_API_KEY", needs_address=True),
    "litellm_proxy": Vendor("litellm", "LITELLM_PROXY_API_KEY", "LITELLM_PROXY_API_BASE", needs_address=True),
    "openai_like": Vendor("compatible", None, "OPENAI_LIKE_API_BASE", "OPENAI_LIKE_API_KEY", needs_address=True),
    "together_ai": Vendor(
        "together",
        "TOGETHERAI_API_KEY",
        "TOGETHER_AI_API_BASE",
        "TOGETHER_API_KEY TOGETHER_AI_API_KEY TOGETHERAI_API_KEY TOGETHER_AI_TOKEN",
        base_url="https://api.together.ai/v1",
        pricing="together",
    ),
    "fireworks_ai": Vendor(
        "fireworks",
        "FIREWORKS_AI_API_KEY",
        "FIREWORKS_API_BASE",
        "FIREWORKS_API_KEY FIREWORKS_AI_API_KEY FIREWORKSAI_API_KEY FIREWORKS_AI_TOKEN",
        base_url="https://api.fireworks.ai/inference/v1",
        pricing="fireworks",
    ),
    "cerebras": Vendor(
        "cerebras", "CEREBRAS_API_KEY", "CEREBRAS_API_BASE", base_url="https://api.cerebras.ai/v1", pricing="cerebras"
    ),
    "perplexity": Vendor(
        "perplexity",
        "PERPLEXITYAI_API_KEY",
        "PERPLEXITY_API_BASE",
        "PERPLEXITYAI_API_KEY PERPLEXITY_API_KEY",
        base_url="https://api.perplexity.ai",
        pricing="perplexity",
    ),
    "moonshot": Vendor(
        "moonshot", "MOONSHOT_API_KEY", "MOONSHOT_API_BASE", base_url="https://api.moonshot.ai/v1", pricing="moonshotai"
    ),
    "deepinfra": Vendor(
        "deepinfra", "DEEPINFRA_API_KEY", "DEEPINFRA_API_BASE", base_url="https://api.deepinfra.com/v1/openai"
    ),
    "sambanova": Vendor("sambanova", "SAMBANOVA_API_KEY", "SAMBANOVA_API_BASE", base_url="https://api.sambanova.ai/v1"),
    "nvidia_nim": Vendor(
        "nvidia", "NVIDIA_NIM_API_KEY", "NVIDIA_NIM_API_BASE", base_url="https://integrate.api.nvidia.com/v1"
    ),
}

# LiteLLM knows these families without a prefix.
_UNPREFIXED = {
    "openai": r"gpt-|chatgpt-|o\d|ft:gpt|text-embedding-(3|ada)|dall-e|whisper-|tts-|(omni|text)-moderation",
    "anthropic": r"claude-[^@]*$",
    "vertex_ai": r"gemini-|claude-.*@",
    "bedrock": r"((us|eu|apac|global)\.)?(anthropic|amazon|meta|mistral|cohere)\.",
}


def split_model(model: str, named: str | None, *, address_decides: bool) -> tuple[str, str]:
    """Returns the prefix, and the vendor's own name for the model. `named` is LiteLLM's `custom_llm_provider`."""
    is_openrouters_own = named == "openrouter" and model.count("/") == 1  # such as openrouter/auto
    if named and (is_openrouters_own or not model.startswith(f"{named}/")):
        model = f"{named}/{model}"
    if prefix := max((each for each in VENDORS if model.startswith(f"{each}/")), key=len, default=None):
        return prefix, _own_name(prefix, model.removeprefix(f"{prefix}/"))
    prefix = next((name for name, start in _UNPREFIXED.items() if re.match(start, model)), None)
    if prefix is None:
        raise ConfigError(f"the vendor of {model!r} is not known here; if it speaks one of our formats, add it by hand")
    if address_decides:
        raise ConfigError(f"LiteLLM may choose its vendor and key by its address; write {prefix}/{model}, or a key")
    return prefix, model


def vendor_of(prefix: str, model: str) -> Vendor:
    if prefix == "azure_ai" and "claude" in model.lower():
        return _AZURE_AI._replace(name="foundry", suffix="/anthropic")
    return VENDORS[prefix]


def _own_name(prefix: str, model: str) -> str:
    if prefix == "azure":
        return re.sub("^(responses|o_series|gpt5_series)/", "", model)  # these only choose LiteLLM's own code
    if prefix != "fireworks_ai" or model.startswith(("accounts/", "FW-", "*")) or "#" in model:
        return model
    if model.startswith(("routers/", "models/")):
        return f"accounts/fireworks/{model}"
    is_router = re.fullmatch("auto|auto-instant|firerouter(/.*)?|.*-fast", model)
    return f"accounts/fireworks/{'routers' if is_router else 'models'}/{model}"
