"""Schemas keep their meaning in each vendor's subset."""

import copy
import random

import pytest

from sseproxy.formats.schemas import as_strict, in_subset, without_top_union

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def test_the_subset_moves_keywords_but_not_properties_of_the_same_name():
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "minimum": {"oneOf": [TEXT | {"format": "uuid"}, TEXT | {"format": "color", "description": "Hue."}]},
            "all": {"type": "array", "items": {"$ref": "#/$defs/x"}, "minItems": 1, "maxItems": 3},
        },
        "required": ["minimum", "all"],
        "$defs": {"x": NUMBER | {"maximum": 9}},
    }
    assert in_subset(schema) == closed(
        minimum={"anyOf": [TEXT | {"format": "uuid"}, TEXT | {"description": 'Hue.\n\n{"format":"color"}'}]},
        all={"type": "array", "items": {"$ref": "#/$defs/x"}, "minItems": 1, "description": '{"maxItems":3}'},
    ) | {"$defs": {"x": NUMBER | {"description": '{"maximum":9}'}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": TEXT},
        closed(a={"type": "object", "properties": {"optional": TEXT}}),
        closed(a={"type": "object"}),
        closed(a={"type": "array"}),
        closed(a={"allOf": [TEXT]}),
        closed(a={}),
        closed(a=TEXT) | {"additionalProperties": NUMBER},
    ],
)
def test_a_schema_that_strict_mode_would_refuse_or_change_is_not_strict(schema):
    assert as_strict(schema) is None


def test_a_unions_branches_are_merged_through_references():
    by_id, by_name = closed(kind={"const": "id"}, id=NUMBER), closed(kind={"const": "name"}, name=TEXT)
    merged = without_top_union(
        {"oneOf": [{"$ref": "#/$defs/a"}, by_name], "allOf": [closed(n=NUMBER)], "$defs": {"a": by_id}}
    )
    kinds = {"anyOf": [{"const": "id"}, {"const": "name"}]}
    assert merged["properties"] == {"n": NUMBER, "kind": kinds, "id": NUMBER, "name": TEXT}
    assert merged["required"] == ["n", "kind"] and '[["kind","id"],["kind","name"]]' in merged["description"]


def test_any_object_is_taken_and_left_as_it_was():
    rng = random.Random(3)
    names = ["properties", "$defs", "items", "anyOf", "oneOf", "allOf", "required", "type", "format", "$ref", "a"]

    def anything(depth):
        if depth and rng.random() < 0.7:
            values = [anything(depth - 1) for _ in range(rng.randint(0, 4))]
            return values if rng.random() < 0.3 else {rng.choice(names): value for value in values}
        return rng.choice([None, True, 1, "object", "array", "#/$defs/a"])

    for _ in range(2000):
        schema = {rng.choice(names): anything(4) for _ in range(3)}
        before = copy.deepcopy(schema)
        assert in_subset(in_subset(schema)) == in_subset(schema)
        assert without_top_union(schema).keys().isdisjoint({"oneOf", "anyOf", "allOf"})
        as_strict(schema)
        assert schema == before
