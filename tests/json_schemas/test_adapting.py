"""What each provider is sent obeys its rules, and still allows what the schema allows."""

import json
import random

import pytest

from harness_host.errors import InputError
from harness_host.tools._output import OutputSchema
from harness_host.tools._validation import validator_of
from harness_protocol import Route
from harness_protocol.plan import build_plan, is_strict, output_format, read_schema
from json_schemas import rules
from json_schemas.samples import HUGE, SAMPLES, TEXT, WHOLE, record, ref, tool_of, within

OPENAI = Route(provider="openai", model="gpt-5.5", api="openai-responses")
CLAUDE = Route(provider="anthropic", model="claude-opus-4-8", api="anthropic-messages")
GEMINI = Route(provider="google", model="gemini-3-pro", api="openai-completions")
LOCAL = Route(provider="local", model="m", api="openai-completions", base_url="http://127.0.0.1")
TOOL_RULES = [
    (OPENAI, rules.check_openai_tool),
    (CLAUDE, rules.check_anthropic_tool),
    (GEMINI, rules.check_gemini_tool),
    (LOCAL, rules.check_openai_tool),
]
NAMES = ["a", "b", "type"]
LEAVES = [None, True, 0, 1, 2.5, "", "a", "ab", 'a"b']


def offered(route, schema):
    plan, specs = build_plan(route, harness="h", context_tokens=1, tools=[tool_of("t", schema)])
    assert specs, plan.diagnostics
    return specs[0]


def accepts(schema, value):
    return validator_of(schema).is_valid(value)


def check_everywhere(schema, valid, *, metaschema):
    original = json.dumps(schema)
    for route, check in TOOL_RULES:
        spec = offered(route, schema)
        check(spec.input_schema, metaschema=metaschema)
        if spec.strict:
            rules.check_openai_strict(spec.input_schema)
        if route is not GEMINI:  # It takes only one type of a union.
            assert [value for value in valid if not accepts(spec.input_schema, value)] == []
    if form := output_format(schema, OPENAI):
        check = rules.check_openai_strict if form["strict"] else rules.check_openai_tool
        check(form["schema"], **({} if form["strict"] else {"metaschema": metaschema}))
    if form := output_format(schema, CLAUDE):
        rules.check_anthropic_format(form["schema"])
    assert json.dumps(schema) == original


@pytest.mark.parametrize("name", SAMPLES)
def test_every_provider_takes_a_form_of_each_sample(name):
    check_everywhere(*SAMPLES[name][:2], metaschema=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", {**SAMPLES, **HUGE})
def test_each_form_is_valid_in_draft_2020_12(name):
    check_everywhere(*{**SAMPLES, **HUGE}[name][:2], metaschema=name not in HUGE)


def random_schema(dice, depth=3):
    """A schema that names its type wherever it constrains one, as people's schemas do."""

    def inner():
        return random_schema(dice, depth - 1)

    def some(make, least=0):
        return {name: make() for name in dice.sample(NAMES, dice.randint(least, 3))}

    leaves = [
        lambda: dice.choice([True, False, {}, ref("node"), {**ref("node"), "description": "N"}]),
        lambda: {"type": dice.sample(["string", "integer", "null", "boolean", "number"], 2)},
        lambda: {"enum": dice.sample(LEAVES, 3)},
        lambda: {"const": dice.choice(LEAVES)},
        lambda: {**TEXT, **dice.choice([{}, {"pattern": "a"}, {"minLength": 1}])},
        lambda: {**WHOLE, **dice.choice([{}, {"minimum": 1}, {"default": 1}])},
    ]

    def an_object():
        properties = some(inner, 1)
        required = [name for name in properties if dice.random() < 0.4]
        more = dice.choice(
            [{}, {}, {"additionalProperties": False}, {"additionalProperties": TEXT}]
        )
        return {"type": "object", "properties": properties, "required": required, **more}

    branches = [
        *[an_object] * 3,
        lambda: {"type": "array", "items": inner()},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": inner()},
        lambda: {dice.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
        lambda: {**an_object(), dice.choice(["anyOf", "allOf"]): [an_object(), an_object()]},
        lambda: {**an_object(), "not": inner()},
    ]
    return dice.choice(leaves + branches if depth else leaves)()


def random_root(dice):
    node = {"type": "object", "properties": {"a": ref("node"), "b": WHOLE}}
    return {**record(v=random_schema(dice)), "$defs": {"node": node}}


def random_value(dice, schema, root, depth=6):
    """A value that follows the shape of a schema, as a decoder would, and so often matches it."""
    if not isinstance(schema, dict) or not depth:
        return dice.choice(LEAVES)
    if "$ref" in schema:
        return random_value(dice, root["$defs"][schema["$ref"].rpartition("/")[2]], root, depth)
    if literals := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
        return dice.choice(literals)
    variants = [v for key in ("anyOf", "oneOf", "allOf") for v in schema.get(key, ())]
    if variants and ("type" not in schema or dice.random() < 0.5):
        return random_value(dice, dice.choice(variants), root, depth)
    if rules.has_type(schema, "object"):
        return {
            name: random_value(dice, member, root, depth - 1)
            for name, member in schema.get("properties", {}).items()
            if name in schema.get("required", ()) or dice.random() < 0.5
        }
    if rules.has_type(schema, "array"):
        members = [*schema.get("prefixItems", ()), schema["items"]][: dice.randint(0, 3)]
        return [random_value(dice, member, root, depth - 1) for member in members]
    return dice.choice([leaf for leaf in LEAVES if accepts(schema, leaf)] or LEAVES)


SEEDS = [range(25), pytest.param(range(25, 1000), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_every_provider_takes_a_form_of_a_random_schema(seeds):
    checked = 0
    for dice in map(random.Random, seeds):
        schema = random_root(dice)
        values = (random_value(dice, schema, schema) for _ in range(8))
        valid = [value for value in values if accepts(schema, value)]
        check_everywhere(schema, valid, metaschema=False)
        assert read_schema(read_schema(schema)) == read_schema(schema)
        checked += len(valid)
    assert checked > 3 * len(seeds)


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_an_answer_in_strict_form_is_valid_once_its_nulls_are_gone(seeds):
    """Wherever the strict form enforces everything, and so has put nothing in words."""
    checked = 0
    for dice in map(random.Random, seeds):
        schema = random_root(dice)
        form = output_format(schema, OPENAI)
        told = str(schema) + str(form)
        if not form["strict"] or any(word in told for word in ("oneOf", "Also:", "in order")):
            continue
        for _ in range(5):
            if accepts(
                form["schema"], answer := random_value(dice, form["schema"], form["schema"])
            ):
                assert accepts(schema, OutputSchema(schema).parse(json.dumps(answer)))
                checked += 1
    assert checked > len(seeds) / 2


def test_a_vendor_gets_a_plain_schema_as_it_was_written():
    schema = record(a={"oneOf": [{**TEXT, "pattern": "a", "x-hint": 1}, {**WHOLE, "minimum": 1}]})
    assert offered(CLAUDE, schema).input_schema == offered(OPENAI, schema).input_schema == schema


def test_what_a_provider_refuses_is_still_told_to_the_model():
    union = offered(CLAUDE, SAMPLES["root_one_of"].schema).input_schema
    assert '{kind: "cat", lives}; {kind: "dog", bark}' in union["description"]
    assert (list(union["properties"]), union["required"]) == (["kind", "lives", "bark"], ["kind"])
    assert (
        '"$filter":{"type":"string"}'
        in (offered(CLAUDE, SAMPLES["odd_names"].schema).input_schema["description"])
    )
    assert offered(LOCAL, SAMPLES["unanchored"].schema).input_schema["properties"]["v"] == {
        "type": "string",
        "description": 'Also: {"pattern":"b+"}',
    }


def test_gemini_is_shown_every_variant_of_a_union_of_objects():
    pet = offered(GEMINI, SAMPLES["pydantic"].schema).input_schema["properties"]["pet"]
    assert list(pet["properties"]) == ["kind", "lives", "friends"]
    assert pet["properties"]["kind"]["enum"] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("member", "kind", "told"),
    [
        ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, "string", '"type":"array"'),
        ({"anyOf": [{"const": "auto"}, WHOLE]}, "string", '{"type":"integer"}'),
        ({"anyOf": [WHOLE, {"type": "number"}]}, "number", ""),
        ({"type": ["integer", "number"]}, "number", ""),
        ({"type": ["string", "null"]}, "string", '{"type":"null"}'),
        ({"oneOf": [record(a=TEXT), record(b=TEXT)]}, "object", "{a}; {b}"),
        ({"oneOf": [{"const": "a"}, {"const": "b", "title": "Bee"}]}, "string", "Bee"),
        ({**TEXT, "format": "date"}, "string", '"format":"date"'),
        ({"additionalProperties": WHOLE}, "object", '{"type":"integer"}'),
        ({"required": ["id"]}, "object", '["id"]'),
        ({**ref("pair"), "description": "A pair."}, "array", '[{"type":"string"},{"type":"int'),
    ],
)
def test_gemini_is_told_in_words_what_its_schemas_cannot_say(member, kind, told):
    schema = {**record(v=member), "$defs": {"pair": {"prefixItems": [TEXT, WHOLE]}}}
    sent = offered(GEMINI, schema).input_schema
    rules.check_gemini_tool(sent)
    assert sent["properties"]["v"]["type"] == kind
    assert told in sent["properties"]["v"].get("description", "")


def test_gemini_is_sent_no_needless_words_and_always_an_object():
    optional = {"anyOf": [{"const": "a"}, {"const": "b"}, {"type": "null"}], "default": None}
    assert "description" not in json.dumps(offered(GEMINI, record(v=optional)).input_schema)
    assert offered(GEMINI, {}).input_schema == {"type": "object"}


def test_two_tools_never_share_the_name_of_different_definitions_in_a_grammar():
    first, second = (
        offered(LOCAL, {**record(v=ref("a")), "$defs": {"a": part}}).input_schema["$defs"]
        for part in (TEXT, WHOLE)
    )
    assert first.keys().isdisjoint(second)


@pytest.mark.parametrize("name", ["root_enum", "root_if", "unlisted"])
def test_a_grammar_allows_the_unlisted_members_that_a_call_needs(name):
    assert offered(LOCAL, SAMPLES[name].schema).input_schema["additionalProperties"] is True


def closed(**members):
    return {**record(**members), "additionalProperties": False}


def test_a_strict_form_can_say_all_that_the_schema_can():
    schema = {"properties": {"a": {**ref("a"), "title": "A"}}, "$defs": {"a": TEXT}}
    for required, values in (([], [True, True]), (["a"], [True, False])):
        form = output_format({**schema, "required": required}, OPENAI)
        assert form["strict"]
        assert [accepts(form["schema"], {"a": value}) for value in ("x", None)] == values
    assert not output_format(record(v={"type": "object"}), OPENAI)["strict"]


def test_a_null_that_the_schema_allows_is_kept():
    output = OutputSchema({"properties": {"a": TEXT, "b": {"type": ["string", "null"]}}})
    assert output.parse('{"a": null, "b": null}') == {"b": None}


def test_a_grammar_gets_no_long_repetition():
    sent = offered(LOCAL, SAMPLES["big_bounds"].schema).input_schema
    assert not any(part.keys() & {"maxLength", "maxItems"} for part in rules.parts(sent))


def test_an_output_schema_has_a_limit_of_size():
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        OutputSchema({"description": "x" * (1 << 20)})


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda n: within(n, TEXT), 10),
        (lambda n: closed(**{f"p{i}": TEXT for i in range(n)}), 5000),
        (lambda n: closed(v={"enum": list(range(n))}), 1000),
        (lambda n: closed(v={"enum": [f"{i:060}" for i in range(n)]}), 250),
        (lambda n: closed(v={"const": "x" * (n - 1)}), 120_000),
    ],
)
@pytest.mark.slow
def test_strict_mode_is_used_up_to_its_limits(make, limit):
    assert [output_format(make(n), OPENAI)["strict"] for n in (limit, limit + 1)] == [True, False]


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda n: {"properties": {f"p{i}": TEXT for i in range(n)}}, 24),
        (lambda n: record(**{f"p{i}": {"type": ["string", "null"]} for i in range(n)}), 16),
    ],
)
def test_anthropic_is_sent_a_format_up_to_its_limits(make, limit):
    assert [bool(output_format(make(n), CLAUDE)) for n in (limit, limit + 1)] == [True, False]


@pytest.mark.parametrize("odd", [5, {"type": "object", "properties": 5}, {"anyOf": 5}, {"enum": 5}])
def test_a_malformed_schema_is_not_strict(odd):
    assert not is_strict(odd)
