"""JSON Schemas in the subsets that vendors take.

No function follows a `$ref` twice or rewrites what it then quotes, so time and output grow as the schema does.
"""

from collections.abc import Callable, Iterator
from typing import Any

from sseproxy.core.errors import bad_request
from sseproxy.core.jsontext import Json, as_text, dumps, without
from sseproxy.core.model import JsonOutput, Request, Tool

MAX_DEPTH = 100  # JSON objects and arrays within each other

_BY_NAME = ("properties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_UNIONS = ("allOf", "anyOf", "oneOf")
_SUBSET_NESTED = ("items", "anyOf", "allOf")
_SAYS_WHAT = ("type", "properties", "$ref", "enum", "const", *_UNIONS)
_IN_SUBSET = frozenset((*_BY_NAME, "$ref", "type", "items", "anyOf", "allOf", "enum", "const", "required", "title"))
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_BOUNDS = (
    "pattern",
    "multipleOf",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minItems",
    "maxItems",
)
_IN_STRICT = _IN_SUBSET - {"allOf"} | {*_BOUNDS, "additionalProperties", "description", "format", "$schema"}


def check_depth(schemas: list[Any], field: str) -> None:
    level = schemas
    for _ in range(MAX_DEPTH):
        values = (node.values() if isinstance(node, dict) else node for node in level)
        if not (level := [each for group in values for each in group if isinstance(each, (dict, list))]):
            return
    raise bad_request(field, f"has a schema that is nested too deeply: more than {MAX_DEPTH} levels of JSON.")


def constrain_output(request: Request) -> None:
    """Fits the output schema to the subset, or puts it in words if that would forbid what it allows."""
    if not ((output := request.json_output) and (schema := output.described_schema())):
        return
    if _is_closable(schema):
        output.schema, output.description = in_subset(schema), None
    else:
        output_in_words(request)


def output_in_words(request: Request) -> None:
    """Replaces the output schema by system text, and by JSON mode if the answer is an object."""
    if (output := request.json_output) and (schema := output.described_schema()):
        request.system.append(f"Answer with JSON that follows this schema, and nothing else:\n{as_text(schema)}")
        request.json_output = JsonOutput() if schema.get("type", "object") == "object" else None
        request.dropped.append("output schema, sent as system text")


def constrain_tool(request: Request, tool: Tool) -> None:
    """Fits a strict tool to the subset. One that takes a free object cannot be strict there."""
    schema = {"type": "object", "properties": {}, "additionalProperties": False} | without_top_union(tool.schema or {})
    if _is_closable(schema):
        tool.schema = in_subset(schema)
    else:
        tool.strict = None
        request.dropped.append("tools.strict")


def add_missing_items(schema: Json) -> None:
    """OpenAI refuses an array without `items`. The empty schema allows what was allowed before."""
    if b'"array"' not in dumps(schema):  # most tools have none, and every translated request comes here
        return
    for node in _walk(schema):
        if isinstance(node, dict) and "items" not in node and _has_type(node, "array"):
            node["items"] = {}


def in_subset(schema: Json) -> Json:
    """Fits a schema to Claude's and Bedrock's constrained output. The rest of it moves into the description."""
    if "oneOf" in schema and "anyOf" not in schema:
        schema = without(schema, "oneOf") | {"anyOf": schema["oneOf"]}
    node = _closed(_map_nested(schema, in_subset, _SUBSET_NESTED))
    node.pop("$schema", None)
    if others := {name: value for name, value in node.items() if not _fits_subset(name, value)}:
        return _described({name: node[name] for name in node if name not in others}, as_text(others))
    return node


def as_strict(schema: Json) -> Json | None:
    """Fits a schema to OpenAI's strict mode. Returns None if that changes its meaning, as for optional fields."""

    def closed(node: Json) -> Json:
        inner = _map_nested(node, closed, _NESTED)
        return inner if "additionalProperties" in node else _closed(inner)

    strict = closed(schema)
    is_object = strict.get("type") == "object" and "anyOf" not in strict
    return strict if is_object and all(map(_fits_strict, _walk(strict))) else None


def without_top_union(schema: Json) -> Json:
    """A tool's parameters as one object, with the properties of all branches."""
    if schema.keys().isdisjoint(_UNIONS):
        return schema
    merged = without(schema, *_UNIONS)
    variants = {name: {as_text(each): each} for name, each in _as_dict(schema.get("properties")).items()}
    required = list(map(str, _as_list(schema.get("required"))))
    for union in _UNIONS:
        branches = _branches(schema, schema.get(union))
        for branch in branches:
            for name, each in _as_dict(branch.get("properties")).items():
                variants.setdefault(name, {})[as_text(each)] = each
        needs = [list(map(str, _as_list(branch.get("required")))) for branch in branches]
        if union == "allOf":
            required += [name for names in needs for name in names]
        elif needs:
            required += sorted(set(needs[0]).intersection(*needs))
            sets = [
                names or list(_as_dict(each.get("properties"))) for names, each in zip(needs, branches, strict=True)
            ]
            merged = _described(merged, f"Give one of these sets of properties: {as_text(sets)}")
    merged["properties"] = {name: _any_of(list(each.values())) for name, each in variants.items()}
    return merged | {"required": list(dict.fromkeys(required))} if required else merged


def _is_closable(schema: Json) -> bool:
    """Whether the schema has no map, no free object and no value of any type."""
    for node in _walk(schema):
        if not isinstance(node, dict):
            continue
        others = node.get("additionalProperties")
        is_map = _as_dict(others) or "patternProperties" in node
        is_free = _has_type(node, "object") and not node.get("properties") and others is not False
        if is_map or is_free or node.keys().isdisjoint(_SAYS_WHAT):
            return False
    return True


def _fits_subset(name: str, value: Any) -> bool:
    limited = {"format": (*_FORMATS, "uri"), "minItems": (0, 1), "additionalProperties": (False,)}
    return name in _IN_SUBSET or name == "description" or value in limited.get(name, ())


def _fits_strict(node: Any) -> bool:
    if not isinstance(node, dict) or node.keys() - _IN_STRICT or node.get("format", "date") not in _FORMATS:
        return False
    if "$ref" in node:
        return len(node) == 1
    if _has_type(node, "object"):
        required = set(map(str, _as_list(node.get("required"))))
        properties = set(_as_dict(node.get("properties")))
        return node.get("additionalProperties") is False and properties == required
    return isinstance(node.get("items"), dict) if _has_type(node, "array") else "type" in node or "anyOf" in node


def _branches(root: Json, union: Any) -> list[Json]:
    """A union's members, with references followed and inner unions opened. Each definition is taken once."""
    definitions = {f"#/{place}/{name}": each for place in _BY_NAME for name, each in _as_dict(root.get(place)).items()}
    branches, waiting = [], list(_as_list(union))
    for member in waiting:
        branch = _as_dict(member)
        branch = _as_dict(definitions.pop(str(branch.get("$ref")), None)) | branch
        waiting += [each for inner in _UNIONS for each in _as_list(branch.get(inner))]
        if branch.keys() & {"properties", "required"}:
            branches.append(branch)
    return branches


def _any_of(variants: list[Any]) -> Any:
    return variants[0] if len(variants) == 1 else {"anyOf": variants}


def _closed(node: Json) -> Json:
    return node | {"additionalProperties": False} if node.get("properties") else node


def _described(node: Json, words: str) -> Json:
    return node | {"description": f"{node['description']}\n\n{words}" if node.get("description") else words}


def _map_nested(schema: Json, change: Callable[[Json], Json], nested: tuple[str, ...]) -> Json:
    """A copy with each directly nested schema changed."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, dict) else value

    copy = dict(schema)
    for name, value in schema.items():
        if name in _BY_NAME and isinstance(value, dict):
            copy[name] = {key: changed(each) for key, each in value.items()}
        elif name in nested:
            copy[name] = changed(value)
    return copy


def _walk(schema: Json) -> Iterator[Any]:
    nodes = [schema]
    for node in nodes:
        yield node
        for name, value in _as_dict(node).items():
            if name in _BY_NAME:
                nodes += _as_dict(value).values()
            elif name in _NESTED or (name == "additionalProperties" and isinstance(value, dict)):
                nodes += value if isinstance(value, list) else [value]


def _has_type(node: Json, name: str) -> bool:
    return name in (node.get("type"), *_as_list(node.get("type")))


def _as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
