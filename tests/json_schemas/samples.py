"""Schemas as people write them, each with values that it accepts and values that it refuses."""

from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from harness_protocol import Tool, ToolResult

TEXT, WHOLE, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DRAFT = {n: f"http://json-schema.org/draft-0{n}/schema#" for n in (3, 4, 6, 7)} | {
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}


class Sample(NamedTuple):
    schema: Any
    valid: list
    invalid: list


def record(**members):
    return {"type": "object", "properties": members, "required": list(members)}


def member(schema, valid, invalid, draft=None, **root):
    """A sample whose one member `v` has this schema."""
    whole = {**({"$schema": DRAFT.get(draft, draft)} if draft else {}), **record(v=schema), **root}
    return Sample(whole, [{"v": v} for v in valid], [{"v": v} for v in invalid])


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def defs(**named):
    return {"$defs": named}


def chain(length, link):
    links = {f"d{n}": link(ref(f"d{n + 1}")) for n in range(length)}
    return defs(**links, **{f"d{length}": WHOLE})


def within(levels, schema):
    for _ in range(levels):
        schema = {"type": "object", "properties": {"v": schema}}
    return schema


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(9, ge=0, description="How many are left.")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: "list[Dog]" = []


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: tuple[float, str] | None = None
    ages: dict[str, int] = {}
    tags: set[str] = set()
    anything: Any = None


CAT, DOG = record(kind={"const": "cat"}, lives=WHOLE), record(kind={"const": "dog"}, bark=TEXT)
TREE = {"type": "object", "properties": {"n": WHOLE, "kids": {"type": "array", "items": ref("t")}}}
ABOVE_0 = {"type": "number", "minimum": 0, "exclusiveMinimum": True}
PAIR = {"type": "array", "items": [TEXT, WHOLE], "additionalItems": False}
LIST_OF = {"$id": "list", "items": {"$dynamicRef": "#item"}, **defs(a={"$dynamicAnchor": "item"})}

SAMPLES = {
    "no_root_type": Sample({"properties": {"a": TEXT}}, [{"a": "x"}, {}], [{"a": 1}]),
    "root_type_list": Sample({**record(a=TEXT), "type": ["object", "null"]}, [{"a": "x"}], [{}]),
    "root_ref": Sample({**ref("a"), **defs(a=record(a=TEXT))}, [{"a": "x"}], [{}]),
    "root_one_of": Sample(
        {"oneOf": [CAT, DOG]},
        [{"kind": "dog", "bark": "wuff"}, {"kind": "cat", "lives": 9}],
        [{"kind": "cat", "bark": "wuff"}],
    ),
    "root_any_of": Sample(
        {"properties": {"a": TEXT, "b": TEXT}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"b": "x"}, {"a": "x"}],
        [{}],
    ),
    "root_all_of": Sample(
        {"allOf": [ref("a"), record(b=WHOLE)], "unevaluatedProperties": False}
        | defs(a=record(a=TEXT)),
        [{"a": "x", "b": 1}],
        [{"a": "x"}, {"a": "x", "b": 1, "c": 1}],
    ),
    "root_not": Sample(
        {"properties": {"a": TEXT, "b": TEXT}, "not": {"required": ["a", "b"]}},
        [{"a": "x"}],
        [{"a": "x", "b": "y"}],
    ),
    "root_enum": Sample({"enum": [{"a": 1}]}, [{"a": 1}], [{}]),
    "unlisted": Sample({"type": "object", "required": ["a"]}, [{"a": 1}], [{}]),
    "root_if": Sample(
        {**record(a=WHOLE), "if": record(a={"const": 1}), "then": record(b=TEXT)},
        [{"a": 2}, {"a": 1, "b": "x"}],
        [{"a": 1}],
    ),
    "required_true": Sample(
        {
            "required": True,
            "properties": {"a": {**TEXT, "required": True}, "b": {"required": False}},
        },
        [{"a": "x"}],
        [{"b": 1}],
    ),
    "draft_3": Sample(
        {
            "$schema": DRAFT[3],
            "extends": {"properties": {"n": {"divisibleBy": 2, "required": True}}},
            "properties": {"a": {"type": "any", "disallow": "null"}, "b": {"type": ["null", TEXT]}},
            "dependencies": {"a": "b"},
        },
        [{"n": 2, "a": 1, "b": "x"}],
        [{}, {"n": 1}, {"n": 2, "a": 1}, {"n": 2, "a": None, "b": None}, {"n": 2, "b": 1}],
    ),
    "draft_4_bound": member(ABOVE_0, [0.5], [0], 4),
    "undeclared_bound": member(ABOVE_0, [0.5], [0]),
    "draft_4_has_no_const": member({**WHOLE, "const": 1}, [2], ["x"], 4),
    "draft_6_bound": member({"exclusiveMinimum": 0}, [1], [0], 6),
    "draft_7_tuple": member(PAIR, [["a", 1]], [[1, "a"], ["a", 1, 2]], 7),
    "unknown_draft": member(PAIR, [["a", 1]], [[1, "a"]], "urn:example:my-draft"),
    "prefix_items": member({"prefixItems": [TEXT, WHOLE], "items": False}, [["a", 1]], [[1]], 2020),
    "draft_7_ignores_siblings": member(
        {"$ref": "#/definitions/a", "maximum": 1}, [5], ["x"], 7, definitions={"a": WHOLE}
    ),
    "siblings": member({**ref("a"), "maximum": 1}, [1], [5, "x"], 2019, **defs(a=WHOLE)),
    "booleans": Sample(
        {"properties": {"a": True, "b": False, "c": {"type": "array", "items": True}}},
        [{"a": [1], "c": [1]}],
        [{"b": 1}],
    ),
    "type_list": member({"type": ["integer", "string", "null"]}, [1, "x", None], [[]]),
    "bare_array": member({"type": "array"}, [[1, "x"]], ["x"]),
    "escaped_pointer": member(ref("a~1b~0c%25d%20é"), [1], ["x"], **defs(**{"a/b~c%d é": WHOLE})),
    "pointer_into_a_list": member(
        {"anyOf": [WHOLE, {"type": "array", "items": {"$ref": "#/properties/v/anyOf/0"}}]},
        [1, [1]],
        [["x"]],
    ),
    "openapi": member({"$ref": "#/components/n"}, [1], ["x"], components={"n": WHOLE}),
    "anchor": member({"$ref": "#n"}, [1], ["x"], **defs(a={"$anchor": "n", **WHOLE})),
    "draft_4_id": member({"$ref": "#n"}, [1], ["x"], 4, definitions={"a": {"id": "#n", **WHOLE}}),
    "embedded_id": member(
        {"$ref": "inner.json"},
        [1],
        ["x"],
        **{"$id": "schemas/root.json"},
        **defs(n=TEXT, a={"$id": "inner.json", **ref("n"), **defs(n=WHOLE)}),
    ),
    "dynamic_ref": member(
        {"type": "array", "$ref": "list"},
        [[1]],
        [["x"]],
        **defs(list=LIST_OF, item={"$dynamicAnchor": "item", **WHOLE}),
    ),
    "metaschema": member({"$ref": DRAFT[7]}, [{"type": "string"}], [{"type": "text"}]),
    "recursion": member(
        ref("t"), [{"kids": [{"kids": [{"n": 1}]}]}], [{"kids": [1]}], **defs(t=TREE)
    ),
    "root_recursion": Sample(
        {"type": "object", "properties": {"n": WHOLE, "next": {"$ref": "#"}}},
        [{"next": {"next": {"n": 1}}}],
        [{"next": {"next": {"n": "x"}}}],
    ),
    "keyword_names": Sample(
        record(**dict.fromkeys(["type", "$ref", "properties", "required", "oneOf", "$defs"], TEXT)),
        [dict.fromkeys(["type", "$ref", "properties", "required", "oneOf", "$defs"], "x")],
        [{"type": "x"}],
    ),
    "keywords_in_values": member(
        {
            "enum": [{"$ref": "#/no", "type": "array"}],
            "default": {"$ref": "#/no"},
            "examples": [{"$id": 1, "required": True}],
        },
        [{"$ref": "#/no", "type": "array"}],
        [{"$ref": "#/no", "type": "array", "items": {}}],
    ),
    "odd_names": Sample(
        record(**{"$filter": TEXT, "ids[]": WHOLE, "größe": WHOLE, "n" * 70: WHOLE}),
        [{"$filter": "x", "ids[]": 1, "größe": 1, "n" * 70: 1}],
        [{"$filter": "x"}],
    ),
    "odd_literals": member({"enum": ['a"b', "c\nd", "", 1, None]}, ['a"b', 1, None], ["a", True]),
    "number_enum": member({"enum": [1, 2]}, [1, 2.0], [3, "1"]),
    "unanchored": member({**TEXT, "pattern": "b+"}, ["abc"], ["ac"]),
    "class_escape": member({**TEXT, "pattern": r"^\d{3}-\w+$"}, ["123-a"], ["١٢٣-a", "123-a\n"]),
    "unicode_property": member({**TEXT, "pattern": r"^(?<name>\p{L}+)$"}, ["Zoë"], ["Z1"]),
    "lookahead": member({**TEXT, "pattern": "^(?!no)[a-z]+$"}, ["yes"], ["nope"]),
    "simple_pattern": member({**TEXT, "pattern": r"^(ab|c)+\.[a-z0-9_-]{2,3}$"}, ["c.d-"], ["c"]),
    "pattern_names": member(
        {"type": "object", "patternProperties": {r"^\p{Lu}": WHOLE}, "additionalProperties": False},
        [{"Ä": 1}],
        [{"ä": 1}, {"Ä": "x"}],
    ),
    "format": member({**TEXT, "format": "email"}, ["no address"], [1]),
    "unknown_format": member({**TEXT, "format": "file-path"}, ["x"], [1]),
    "whole_float": member(WHOLE, [1.0], [1.5, True]),
    "decimal_step": member({"type": "number", "multipleOf": 0.01}, [19.99, 0.07], [0.075]),
    "big_bounds": Sample(
        record(
            a={**TEXT, "maxLength": 100_000},
            b={"type": "array", "items": TEXT, "maxItems": 5000},
            c={**WHOLE, "minimum": 0.5, "maximum": 2**64},
        ),
        [{"a": "x", "b": [], "c": 1}],
        [{"a": "x", "b": [], "c": 0}],
    ),
    "notes_named_like_old_keywords": member(
        {**TEXT, "extends": "Base", "dependencies": ["a"], "id": 7}, ["x"], [1]
    ),
    "null_keywords": Sample(
        {"properties": {"a": {**TEXT, "enum": None, "description": None}}, "required": None},
        [{"a": "x"}],
        [{"a": 1}],
    ),
    "pydantic": Sample(
        Home.model_json_schema(),
        [
            {
                "pet": {"kind": "dog", "friends": [{"kind": "dog"}]},
                "place": [1, "x"],
                "ages": {"a": 1},
            }
        ],
        [{"pet": {"kind": "cat", "lives": -1}}, {"pet": {"kind": "cat"}, "tags": ["a", "a"]}],
    ),
}

HUGE = {
    "alias_chain": member(ref("d0"), [1], ["x"], **chain(1500, lambda next: next)),
    "object_chain": member(
        ref("d0"), [{"v": {}}], [{"v": 1}], **chain(1200, lambda n: within(1, n))
    ),
    "doubling": member(
        ref("d0"),
        [{"a": {}}],
        [{"b": 1}],
        **chain(40, lambda next: {"type": "object", "properties": {"a": next, "b": next}}),
    ),
    "deep": member(within(390, WHOLE), [{"v": {}}], [{"v": 1}]),
    "many_unions": member(
        {"allOf": [{"anyOf": [within(1, WHOLE), {"required": [f"p{n}"]}]} for n in range(40)]},
        [{"v": 1}],
        [{"v": "x"}],
    ),
}

INVALID = {
    "unknown_type": (record(a={"type": "text"}), 'not "text" - at `#/properties/a`'),
    "properties_as_a_list": ({"properties": ["a"]}, "properties must be an object"),
    "type_in_place_of_a_schema": (record(a="string"), "a schema in properties must be"),
    "required_as_text": ({"required": "a"}, "required must be a list of names"),
    "bound_as_text": (record(a={"minimum": "1"}), "minimum must be a number"),
    "empty_union": (record(a={"anyOf": []}), "anyOf must be a list of schemas"),
    "dangling_ref": (record(a=ref("none")), "refers to #/$defs/none"),
    "remote_ref": (record(a={"$ref": "other.json#/a"}), "refers to other.json#/a"),
    "circle": ({**record(a=ref("a")), **defs(a=ref("b"), b={"allOf": [ref("a")]})}, "without end"),
    "broken_pattern": (record(a={"pattern": "("}), "pattern '(' cannot be checked"),
    "not_json": ({"default": object()}, "not JSON"),
    "no_object": ({"type": "array"}, "must be an object, not array"),
    "no_object_variant": ({"anyOf": [TEXT, WHOLE]}, "must be an object"),
    "false": (False, "no arguments could match"),
}


def tool_of(name, schema, ran=None):
    """A tool that answers `ran`, and appends its name and arguments to the list `ran`."""

    async def run(arguments, turn):
        if ran is not None:
            ran.append((name, arguments))
        return ToolResult("ran")

    return Tool(name=name, description="A tool.", input_schema=schema, run=run, replay_safe=True)


def tools_of(samples, ran=None):
    return [tool_of(name, sample.schema, ran) for name, sample in samples.items()]
