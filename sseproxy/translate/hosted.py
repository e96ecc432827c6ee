"""Tools that a provider runs itself. A model that silently lost its only tool would invent the results."""

from sseproxy.core.errors import bad_request
from sseproxy.core.model import Request


def settle_hosted(request: Request) -> None:
    """Keep the web search if the answer depends on it. Beside functions, hosted tools are dropped."""
    forced = [tool for tool in request.hosted if tool.forced]
    alone = not request.tools and request.tool_choice != "none" and not request.allowed_tools
    needed = forced or (request.hosted if alone else [])
    kept = next((tool for tool in needed if tool.search), None)
    if needed and not kept:
        raise bad_request(needed[0].field, f"({needed[0].kind}) is run by its vendor, and the answer depends on it.")
    request.dropped += [f"{tool.field}: {tool.kind}" for tool in request.hosted if tool is not kept]
    request.hosted = [kept] if kept else []
    if kept and kept.search:
        request.web_search = kept.search
        request.web_search.forced = request.tool_choice == "required"
        request.tool_choice, request.allowed_tools = None, []


def refuse_unserved_search(request: Request) -> None:
    """After rendering, since a format that has a web search takes it."""
    if request.web_search:
        tool = request.hosted[0]
        raise bad_request(tool.field, f"({tool.kind}) needs a web search, which the provider's format does not have.")
