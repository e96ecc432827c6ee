"""Checks a value against a caller's JSON Schema, within a bound on time, and without fetching anything.

A false alarm is worse than a miss, so what cannot be checked passes.
"""

from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import islice
from time import thread_time
from typing import Any

import msgspec
from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import extend
from pydantic_core import SchemaError, SchemaValidator
from pydantic_core.core_schema import str_schema
from referencing import Registry

from sseproxy.core.jsontext import Json

MAX_SECONDS = 0.5  # of processor time, for all values of one answer
MAX_DEPTH = 120
MAX_PATTERN = 2000  # characters

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Json], Errors]  # of a validator, the keyword's value, an instance and its schema

_STANDARD: dict[str, Keyword] = Draft202012Validator.VALIDATORS


class Checker:
    def __init__(self) -> None:
        self._deadline = thread_time() + MAX_SECONDS
        self._depth = 0
        self._patterns: dict[str, SchemaValidator | None] = {}
        keywords = _STANDARD | {
            "$ref": _local_reference,
            "$dynamicRef": _unchecked,
            "oneOf": _STANDARD["anyOf"],  # as the vendors read it
            "enum": _enum,
            "multipleOf": _multiple_of,
            "uniqueItems": _unique_items,
            # The library's own versions of these use a matcher that can take exponential time.
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "unevaluatedProperties": _unchecked,
        }
        bounded = {name: self._bounded(name, keyword) for name, keyword in keywords.items()}
        self._validator = extend(Draft202012Validator, bounded)  # type: ignore[no-untyped-call]

    def problem(self, value: Any, schema: Json) -> str | None:
        """Names the keyword that the value breaks. It quotes nothing of the value, since records hold no answer."""
        try:
            error = next(self._validator(_without_dialects(schema), registry=Registry()).iter_errors(value), None)
        except Exception:  # the time is up, or the schema is not a valid one
            return None
        return f"`{error.validator or 'false'}`" if error else None

    def _bounded(self, name: str, keyword: Keyword) -> Keyword:
        def bounded(validator: Any, value: Any, instance: Any, schema: Json) -> Errors:
            self._look_at_clock()
            is_nullable = instance is None and schema.get("nullable") is True  # OpenAPI's spelling
            is_old_flag = name.startswith("exclusive") and isinstance(value, bool)  # draft 4's
            if is_nullable or is_old_flag:
                return iter(())
            self._depth += 1
            try:
                return iter(list(islice(keyword(validator, value, instance, schema) or (), 1)))
            finally:
                self._depth -= 1

        return bounded

    def _look_at_clock(self) -> None:
        if thread_time() > self._deadline or self._depth > MAX_DEPTH:
            raise TimeoutError

    def _matches(self, pattern: str, text: str) -> bool | None:
        """None for a pattern that cannot be matched in linear time, such as one that looks ahead."""
        self._look_at_clock()
        if pattern not in self._patterns:
            self._patterns[pattern] = _compiled(pattern)
        matcher = self._patterns[pattern]
        return matcher.isinstance_python(text) if matcher else None

    def _pattern(self, validator: Any, pattern: str, instance: Any, schema: Json) -> Errors:
        if isinstance(instance, str) and self._matches(pattern, instance) is False:
            yield ValidationError("")

    def _pattern_properties(self, validator: Any, patterns: Json, instance: Any, schema: Json) -> Errors:
        for name in instance if isinstance(instance, dict) else ():
            for pattern, inner in patterns.items():
                if self._matches(pattern, name):
                    yield from validator.descend(instance[name], inner)

    def _additional_properties(self, validator: Any, inner: Any, instance: Any, schema: Json) -> Errors:
        patterns = schema.get("patternProperties", ())
        for name in instance.keys() - schema.get("properties", ()) if isinstance(instance, dict) else ():
            if all(self._matches(pattern, name) is False for pattern in patterns):
                yield from [ValidationError("")] if inner is False else validator.descend(instance[name], inner)


def _compiled(pattern: str) -> SchemaValidator | None:
    try:
        return SchemaValidator(str_schema(pattern=pattern)) if len(pattern) <= MAX_PATTERN else None
    except SchemaError:
        return None


def _without_dialects(node: Any) -> Any:
    """The library would change to its own, unbounded validator wherever a schema names a dialect."""
    if isinstance(node, list):
        return list(map(_without_dialects, node))
    if not isinstance(node, dict):
        return node
    return {name: _without_dialects(each) for name, each in node.items() if name != "$schema" or type(each) is dict}


def _unchecked(validator: Any, value: Any, instance: Any, schema: Json) -> Errors:
    yield from ()


def _local_reference(validator: Any, reference: str, instance: Any, schema: Json) -> Errors:
    if reference.startswith("#"):
        yield from _STANDARD["$ref"](validator, reference, instance, schema)


def _enum(validator: Any, values: list[Any], instance: Any, schema: Json) -> Errors:
    """Google's schemas list numbers as strings."""
    if not (type(instance) in (int, float) and "type" in schema and str(instance) in values):
        yield from _STANDARD["enum"](validator, values, instance, schema)


def _multiple_of(validator: Any, factor: float, instance: Any, schema: Json) -> Errors:
    """In binary, 19.99 is no multiple of 0.01."""
    if type(instance) in (int, float) and Decimal(str(instance)) % Decimal(str(factor)):
        yield ValidationError("")


def _unique_items(validator: Any, is_wanted: bool, instance: Any, schema: Json) -> Errors:
    """The library would compare each pair of objects."""
    if is_wanted and isinstance(instance, list):
        spellings = {msgspec.json.encode(each, order="sorted") for each in instance}
        if len(spellings) < len(instance):
            yield ValidationError("")
