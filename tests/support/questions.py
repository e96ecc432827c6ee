"""What a client of each format sends.

    route("gemini", "m", stream=True)      # "/v1beta/models/m:streamGenerateContent?alt=sse"
    question("openai", "m", stream=True)   # the body, as a dict; without `stream` the field is left out
    question("openai", "m", tools=True, temperature=0)   # offers two tools; other keywords become fields
    key_headers("anthropic", "a key")

Here and in `answers` and `reader`, a format is one of `FORMATS` or one of the Gemini family's `VARIANTS`.
"""

FORMATS = ("openai", "responses", "anthropic", "gemini")
VARIANTS = ("vertex", "cloudcode")
PAIRS = [(client, provider) for client in FORMATS for provider in FORMATS]

PROMPT = "Say hello."
TOOLS = {
    "weather": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    "clock": {"type": "object", "properties": {"zone": {"type": "string"}}, "required": ["zone"]},
}


def family(format):
    return "gemini" if format in VARIANTS else format


def route(format, model="m", *, stream=False, array=False):
    """`stream` matters to the Gemini family only, and `array` asks it for a streamed JSON array."""
    verb = "streamGenerateContent" + ("" if array else "?alt=sse") if stream else "generateContent"
    return {
        "openai": "/v1/chat/completions",
        "responses": "/v1/responses",
        "anthropic": "/v1/messages",
        "gemini": f"/v1beta/models/{model}:{verb}",
        "vertex": f"/v1/projects/p/locations/global/publishers/google/models/{model}:{verb}",
        "cloudcode": f"/v1internal:{verb}",
    }[format]


def key_headers(format, key):
    if format == "anthropic":
        return {"x-api-key": key}
    return {"x-goog-api-key": key} if format == "gemini" else {"authorization": f"Bearer {key}"}


def question(format, model="m", *, prompt=PROMPT, tools=False, **fields):
    if tools:
        fields["tools"] = tool_declarations(format) if tools is True else tools
    if family(format) == "gemini":
        fields.pop("stream", None)  # the route says it
        body = {"contents": [{"role": "user", "parts": [{"text": prompt}]}], **fields}
        return {"model": model, "request": body} if format == "cloudcode" else body
    if format == "responses":
        return {"model": model, "input": prompt, **fields}
    limit = {"max_tokens": 256} if format == "anthropic" else {}
    return {"model": model, "messages": [{"role": "user", "content": prompt}], **limit, **fields}


def tool_declarations(format):
    if format == "anthropic":
        return [{"name": name, "input_schema": schema} for name, schema in TOOLS.items()]
    functions = [{"name": name, "parameters": schema} for name, schema in TOOLS.items()]
    if format == "openai":
        return [{"type": "function", "function": function} for function in functions]
    if format == "responses":
        return [{"type": "function", **function} for function in functions]
    return [{"functionDeclarations": functions}]
