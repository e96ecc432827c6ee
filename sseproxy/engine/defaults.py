"""Gives a request the limit, effort and temperature of its model's table, where it has none of its own."""

from msgspec.structs import replace

from sseproxy.config.schema import Model
from sseproxy.core.profile import Profile
from sseproxy.engine.call import Call
from sseproxy.engine.engine import Next
from sseproxy.engine.reply import Reply
from sseproxy.formats.defaults import DEFAULTS, Defaults
from sseproxy.formats.interfaces import ClientRequest, Format
from sseproxy.operations.conversations import GENERATE
from sseproxy.routing.router import Router


def add_output_limit(router: Router, call: Call, next: Next) -> Reply:
    """This is a step, so that the budget reserves for the limit."""
    if call.operation is GENERATE and (limit := router.settings(call.asked.model).max_output_tokens):
        defaults = _defaults(call.asked, call.client)
        defaults.limit(limit)
        call = call.asking(replace(call.asked, fields=defaults.fields))
    return next(call)


def with_model_settings(
    asked: ClientRequest, client: Format, upstream: Format, table: Model, profile: Profile
) -> ClientRequest:
    """The effort and the temperature wait for the target, since their spelling depends on its model."""
    effort, temperature = table.reasoning_effort, table.temperature
    if asked.operation != GENERATE.name or (effort is None and temperature is None):
        return asked
    passes_through = client.wire.family == upstream.wire.family and not client.wire.spelled_in(asked.fields)
    model, defaults = profile if passes_through else None, _defaults(asked, client)
    if sent := profile.effort_for(effort) if effort and model else effort:
        defaults.effort(sent, model)
    is_ours = defaults.fields != asked.fields  # otherwise the client has an effort of its own
    if temperature is not None and (not model or "temperature" in model.knobs(sent if is_ours else None)):
        defaults.temperature(temperature, model)
    return replace(asked, fields=defaults.fields)


def _defaults(asked: ClientRequest, client: Format) -> Defaults:
    return DEFAULTS[client.wire.spelled_in(asked.fields) or client.wire.family](asked.fields)
