"""The whole file as our tables."""

from sseproxy.cli.litellm.deployments import Deployments
from sseproxy.cli.litellm.models import Models
from sseproxy.cli.litellm.providers import timeouts
from sseproxy.cli.litellm.source import Section
from sseproxy.core.jsontext import Json


def convert(root: Section) -> dict[str, Json]:
    router, library, general = map(root.section, ("router_settings", "litellm_settings", "general_settings"))
    deployments = Deployments(root)
    if router.values.get("routing_strategy") == "simple-shuffle":  # which is what weights do
        del router.values["routing_strategy"]
    server = timeouts(library, "request_timeout") | timeouts(router, "timeout")
    if library.take("json_logs", bool, "true or false"):
        server["log_format"] = "json"
    return {
        "server": server,
        "providers": deployments.providers,
        "models": Models(deployments, router, library).table(),
        "keys": _keys(general),
        "prices": deployments.prices,
    }


def _keys(general: Section) -> Json:
    if not (key := general.secret("master_key")):
        general.note("master_key", "is not set, so only this machine is answered until you run `sseproxy keys add`")
        return {}
    return {
        "master": {"key_env": general.source.variable_for(key, "master_key", general.at("master_key")), "admin": True}
    }
