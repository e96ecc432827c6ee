"""The prefixes of LiteLLM's model names, and what each stands for."""

import re
from typing import NamedTuple


class Vendor(NamedTuple):
    name: str  # of our preset, if there is one
    key: str | None = None  # the variable that LiteLLM reads if no key is given
    base_url: str | None = None  # for one that speaks OpenAI's format and has no preset
    pricing: str | None = None
    suffix: str = ""  # what our base URL has after LiteLLM's
    base_variable: str | None = None  # where LiteLLM finds an address that each user has for themselves


COMPATIBLE = Vendor("compatible")
_FOUNDRY = Vendor("foundry", "AZURE_AI_API_KEY", suffix="/anthropic", base_variable="AZURE_AI_API_BASE")
_OLLAMA = Vendor("ollama", suffix="/v1")

VENDORS = {
    "openai": Vendor("openai", "OPENAI_API_KEY"),
    "text-completion-openai": Vendor("openai", "OPENAI_API_KEY"),
    "openai/responses": Vendor("openai-responses", "OPENAI_API_KEY"),
    "anthropic": Vendor("anthropic", "ANTHROPIC_API_KEY"),
    "gemini": Vendor("gemini", "GEMINI_API_KEY"),
    "vertex_ai": Vendor("vertex"),
    "vertex_ai_beta": Vendor("vertex"),
    "bedrock": Vendor("bedrock"),
    "bedrock/converse": Vendor("bedrock"),
    "bedrock/invoke": Vendor("bedrock"),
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

# LiteLLM knows these families without a prefix.
_UNPREFIXED = {
    "openai": r"gpt-|chatgpt-|o\d|ft:gpt|text-embedding-(3|ada)|dall-e|whisper-|tts-|(omni|text)-moderation",
    "anthropic": r"claude-",
    "vertex_ai": r"gemini-",
    "bedrock": r"((us|eu|apac|global)\.)?(anthropic|amazon|meta|mistral|cohere)\.",
}


def vendor_of(model: str, named: str | None) -> tuple[Vendor | None, str]:
    """The vendor, and the model's name there. `named` is `custom_llm_provider`."""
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
