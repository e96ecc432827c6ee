"""Converts one deployment's `litellm_params` into a [providers] table."""

import re
from typing import Any
from urllib.parse import urlsplit

from sseproxy.cli.litellm.reader import REFERENCE, SECRET_NAME, Section
from sseproxy.cli.litellm.vendors import COMPATIBLE, split_model, vendor_of
from sseproxy.config.presets import presets
from sseproxy.core.errors import ConfigError
from sseproxy.core.jsontext import Json, present

UNKNOWN_ADDRESS = "https://fill-this-in.invalid"
MAX_BODY_VALUES = 200  # YAML's aliases can make a short file stand for billions

_AZURE = ("azure", "foundry")
_AZURE_HOSTS = (".openai.azure.com", ".services.ai.azure.com", ".cognitiveservices.azure.com")
_AZURE_TAIL = re.compile(r"(/openai(/v1|/deployments/(?P<deployment>[^/]+))?|/models|/anthropic(/v1)?)?$")
_ADDRESS = re.compile(r"(https?://)([^/]*@)?([\w.:\[\]-]+)(/[!\"$->@-~]*)?([?#].*)?", re.ASCII)
_ROUTE = re.compile(r"/(chat/completions|completions|embeddings|responses|v1/messages|api/chat|api/generate)$")
_NO_KEY = re.compile(
    r"none|null|empty|dummy|fake(-key)?|anything|ollama|lm-studio|not?[-_ ]?(needed|required|key)", re.I
)
_PLAIN_HEADER = re.compile(r"anthropic-(beta|version)|openai-(beta|project)|http-referer|x-title|user-agent", re.I)

# With one of these, LiteLLM asks another host than the deployment names, or none.
_DETOURS = ("use_litellm_proxy", "use_psc_endpoint_format", "use_xai_oauth", "mock_response")
_DESTINATION = re.compile(r"api_(base|key)|base_url|custom_llm_provider|model(_id)?|(aws|vertex)_.*")


class SharedSettings:
    """Reads the settings outside `model_list` that bear on each deployment's provider."""

    def __init__(self, router: Section, library: Section) -> None:
        self.stream_timeout = router.number("stream_timeout", 1e6)
        self.organization = library.secret("organization")
        self.vertex = {name: library.secret(name) for name in ("vertex_project", "vertex_location")}
        # LiteLLM gives a shared address or key to some vendors only, and ranks it differently for each.
        given = {str(name) for name, value in library.values.items() if value}
        self.has_address = "api_base" in given
        self.key_names = {name for name in given if name.endswith("_key")}
        defaults = router.values.get("default_litellm_params")
        self.detour = None
        if isinstance(defaults, dict) and any(_DESTINATION.fullmatch(str(name)) for name in defaults):
            self.detour = "default_litellm_params"
        elif "use_litellm_proxy" in given or library.reader.is_on("USE_LITELLM_PROXY"):
            self.detour = "use_litellm_proxy"


class Destination:
    """Works out where LiteLLM sends a deployment's requests. It raises ConfigError where that is not certain."""

    def __init__(self, params: Section, shared: SharedSettings) -> None:
        self._params, self._shared, self._reader = params, shared, params.reader
        if detour := shared.detour or next((name for name in _DETOURS if params.values.get(name)), None):
            raise ConfigError(f"{detour} changes where its requests go; add it by hand")
        self._prefix, self.model = split_model(
            params.text("model") or "",
            params.text("custom_llm_provider"),
            address_decides=bool(params.first_given("base_url", "api_base") and not params.first_given("api_key")),
        )
        self._vendor = vendor_of(self._prefix, self.model)
        region = self._region()
        if not re.fullmatch(self._vendor.models, self.model):
            raise ConfigError(f"LiteLLM asks {self.model!r} at a path of its own; add it by hand")
        address = self._address()
        is_compatible = address and self._vendor.own_host not in (None, urlsplit(address).hostname)
        vendor = COMPATIBLE if is_compatible else self._vendor
        self.name = vendor.name  # a suggestion for the provider's
        self.table: Json
        if vendor.name in presets():
            self.table = present(preset=vendor.name, base_url=address)
        else:
            self.table = present(format="openai", base_url=address or vendor.base_url, pricing=vendor.pricing)
        self.table |= self._login() | region | self._timeouts() | self._headers() | _extra_body(params)

    def _region(self) -> Json:
        if self._vendor.cloud == "aws":
            return self._aws_region()
        return self._google_region() if self._vendor.cloud == "google" else {}

    def _aws_region(self) -> Json:
        model = self._params.text("model_id") or self.model
        before_model = re.match(r"([a-z]{2}(?:-[a-z]+)+-\d+)/", model)
        self.model = model[before_model.end() :] if before_model else model
        named = before_model or re.match(r"arn:[\w-]+:bedrock:([\w-]+):", model)
        if named and not self._params.first_given("aws_region_name"):
            return {"region": named[1]}
        if not (region := self._setting("aws_region_name", "AWS_REGION_NAME AWS_REGION AWS_DEFAULT_REGION")):
            raise ConfigError("its region is not known; set aws_region_name or AWS_REGION, and import again")
        return {"region": region}

    def _google_region(self) -> Json:
        params = self._params
        for name, shared in self._shared.vertex.items():
            older = params.values.pop(name.replace("vertex_", "vertex_ai_"), None)
            params.values[name] = params.values.get(name) or older or shared
        if not (project := self._setting("vertex_project", "VERTEXAI_PROJECT")):
            raise ConfigError("its project is not known; set vertex_project or VERTEXAI_PROJECT, and import again")
        if not (location := self._setting("vertex_location", "VERTEXAI_LOCATION VERTEX_LOCATION")):
            params.note("vertex_location", "is not set, so us-central1 is filled in, LiteLLM's default for most models")
        if self.model == "*":
            params.note("model", "only Google's models and Claude are served, not those of other publishers")
        return {"project": project, "location": location or "us-central1"}

    def _setting(self, name: str, variables: str) -> str | None:
        """Returns the deployment's own value, or else that of the first variable that is set."""
        if not self._params.first_given(name):
            self._params.values[name] = self._reader.first_set(variables)
        is_given = self._params.first_given(name)
        if not (value := self._params.text(name)) and is_given:
            raise ConfigError(f"the value of its {name} is not known")
        return value

    def _address(self) -> str | None:
        params, vendor = self._params, self._vendor
        name = params.first_given("aws_bedrock_runtime_endpoint", "base_url", "api_base")
        variable = self._reader.first_set(vendor.addresses)
        if self._shared.has_address and (not name or vendor.name == "ollama"):
            raise ConfigError("litellm_settings.api_base may be its address; move that to the deployments it is for")
        if vendor.cloud == "aws" and variable and name in ("base_url", "api_base"):
            raise ConfigError(f"both {name} and {vendor.addresses} give it an address; keep one of them")
        if not name:
            name = "api_base"
            if not (variable or vendor.needs_address):
                self._reader.note_unset(vendor.addresses)
                return None
            params.values[name] = variable or REFERENCE + vendor.addresses.split()[0]
        text = params.text(name)
        if not (found := _ADDRESS.fullmatch(text or "")):
            params.note(name, "is not an http(s) address; fill base_url in")
            return UNKNOWN_ADDRESS + vendor.suffix
        scheme, login, host, path, query = found.groups("")
        if login or query:
            params.note(name, "its login or query is left out, since it may hold a secret; see `headers_env`")
        return scheme + host + self._base_path(host.lower(), path.rstrip("/"))

    def _base_path(self, host: str, path: str) -> str:
        """Returns the path to which our endpoint adds the rest of what LiteLLM would ask."""
        vendor = self._vendor
        is_whole = vendor.whole_address and self._reader.is_on(vendor.whole_address)
        if is_whole and not path.endswith("/v1/messages"):
            raise ConfigError("LiteLLM adds nothing to its address, and we would add /v1/messages")
        if vendor.version:
            if not path.endswith(vendor.version):
                raise ConfigError(f"LiteLLM adds /models to its address, and we would add {vendor.version}/models")
            return path.removesuffix(vendor.version)
        if vendor.cloud == "google":
            if path not in ("", "/v1", "/v1beta1"):
                raise ConfigError("LiteLLM takes its address for the model's own, and we would add a path")
            return ""
        path = _ROUTE.sub("", path)
        if vendor.name in _AZURE:
            path = self._azure_resource(host, path)
        return path.removesuffix(vendor.suffix) + vendor.suffix

    def _azure_resource(self, host: str, path: str) -> str:
        tail = _AZURE_TAIL.search(path)
        assert tail  # the pattern matches an empty end too
        self.model = tail["deployment"] or self.model
        if self._vendor.name == "azure" and not (host.endswith(_AZURE_HOSTS) or tail[0] == "/openai/v1"):
            if self._prefix == "azure_ai":
                raise ConfigError("its address is not an Azure resource's; if it speaks OpenAI's format, write openai/")
            self._params.note("api_base", "is not an Azure resource's own; check that it serves /openai/v1")
        return path[: tail.start()]

    def _login(self) -> Json:
        params, vendor = self._params, self._vendor
        if vendor.cloud == "google":
            if self._reader.first_set("VERTEXAI_CREDENTIALS"):
                params.values.setdefault("vertex_credentials", True)  # so that the report has its advice
            return {"google_auth": True}
        key = params.secret("api_key") or self._implied_key()
        if key and _NO_KEY.fullmatch(key):
            params.note("api_key", "looks like a placeholder, so no key is sent")
            return {"api_key_env": []} if "key_variable" in presets().get(self.name, {}) else {}
        if key:
            variable = self._reader.variable_for(key, f"{self.name}_key", params.at("api_key"))
            is_token = vendor.token and key == REFERENCE + vendor.token
            return present(api_key_env=variable, key_header="authorization" if is_token else None)
        if vendor.cloud == "aws":
            for name in ("aws_access_key_id", "aws_secret_access_key", "aws_session_token"):
                if params.values.get(name) == REFERENCE + name.upper():  # where botocore looks by itself
                    del params.values[name]
            return present(aws_auth=True, aws_profile=params.text("aws_profile_name"))
        return {"azure_auth": True} if vendor.name in _AZURE else {}

    def _implied_key(self) -> str | None:
        """Returns a reference to the variable that LiteLLM reads for a deployment with no key."""
        params, vendor = self._params, self._vendor
        if vendor.name in _AZURE and params.first_given("azure_ad_token", "tenant_id", "client_id"):
            return None
        for name in ("api_key", f"{vendor.name}_key", f"{self._prefix}_key"):
            if name in self._shared.key_names and vendor.cloud != "aws":
                raise ConfigError(f"litellm_settings.{name} may be its key; move that to the deployments it is for")
        variables = vendor.keys or vendor.key or ""
        if found := self._reader.first_set(variables):
            return found
        if vendor.name in _AZURE and self._reader.first_set("AZURE_AD_TOKEN AZURE_CLIENT_ID"):
            params.values["client_id"] = True  # so that the report has its advice
            return None
        if variables != vendor.key:
            self._reader.note_unset(variables)
        return REFERENCE + vendor.key if vendor.key else None

    def _timeouts(self) -> Json:
        """`stream_timeout` bounds each chunk. A whole answer would not come in that time, so all are streamed."""
        whole = timeout(self._params, "request_timeout") | timeout(self._params, "timeout")
        if chunk := self._params.number("stream_timeout", 1e6) or self._shared.stream_timeout:
            self._reader.note(self._params.place, "its limit for each chunk holds for unstreamed requests too")
            return {"first_output_timeout": chunk, "idle_timeout": chunk, "force_stream": True}
        return whole

    def _headers(self) -> Json:
        """Any header but a few known ones may hold a secret."""
        params = self._params
        given = params.take("headers", dict, "a mapping") or {}
        given = given | (params.take("extra_headers", dict, "a mapping") or {})
        organization = params.secret("organization")
        if not organization and self._vendor.key == "OPENAI_API_KEY":
            organization = self._shared.organization or self._reader.first_set("OPENAI_ORGANIZATION")
        if organization:
            given["OpenAI-Organization"] = organization
        plain, secret, place = {}, {}, params.at("extra_headers")
        for name, value in given.items():
            is_plain = _PLAIN_HEADER.fullmatch(str(name)) or value == organization
            if not (re.fullmatch(r"[\w-]+", str(name), re.ASCII) and isinstance(value, str | int | float)):
                self._reader.note(place, "a header whose name or value HTTP does not allow is left out")
            elif is_plain and not str(value).startswith(REFERENCE):
                plain[str(name)] = str(value)
            else:
                secret[str(name)] = self._reader.variable_for(str(value), f"header_{name}", f"{place}.{name}")
        return present(headers=plain or None, headers_env=secret or None)


def timeout(section: Section, name: str) -> Json:
    """LiteLLM's limit for a whole answer becomes our limit for the first output."""
    return present(first_output_timeout=section.number(name, 1e6) or None)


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
            if not all(isinstance(name, str) and not SECRET_NAME.search(name) for name in value):
                return False
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
        elif not isinstance(value, str | int | float) or str(value).startswith((REFERENCE, "sk-", "Bearer ")):
            return False
    return False
