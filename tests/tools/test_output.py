from dataclasses import dataclass
from threading import Thread
from typing import TypedDict

import msgspec
import pydantic
import pytest

from harness_host.errors import InputError, InvalidOutputError
from harness_host.testing import comment, say
from tools.support import open_bench

pytestmark = pytest.mark.anyio


@dataclass
class Data:
    score: int


class Struct(msgspec.Struct):
    score: int


class Dict(TypedDict):
    score: int


class Model(pydantic.BaseModel):
    score: int


class Tree(msgspec.Struct):
    children: "list[Tree]" = []


SCHEMA = {
    "type": "object",
    "properties": {"score": {"$ref": "#/$defs/whole"}},
    "$defs": {"whole": {"type": "integer"}},
}


async def answered(output, *steps):
    async with open_bench() as bench:
        bench.model.script(*steps)
        return await bench.host.run("Rate it", output=output), bench.model.requests[0]


@pytest.mark.parametrize("output", [Data, Struct, Dict, Model, SCHEMA])
async def test_the_final_answer_is_parsed(output):
    result, _ = await answered(output, comment("Not JSON."), say('{"score": 3}'))
    assert result.output == ({"score": 3} if output is SCHEMA else output(score=3))
    assert result.to_dict()["output"] == {"score": 3}


@pytest.mark.parametrize("output", [Data, Struct, Dict, Model, SCHEMA])
async def test_a_mismatch_names_the_field(output):
    with pytest.raises(InvalidOutputError, match="score"):
        await answered(output, say('{"score": "high"}'))


@pytest.mark.parametrize("text", ["Three, I think.", '{"score": NaN}', "[" * 100_000])
async def test_what_is_not_json_is_invalid(text):
    with pytest.raises(InvalidOutputError, match="not JSON"):
        await answered(Data, say(text))


async def test_a_code_fence_and_a_list_are_fine():
    result, _ = await answered(list[Data], say('```json\n[{"score": 1}]\n```'))
    assert result.output == [Data(1)]


async def test_a_union_of_classes_is_fine():
    result, _ = await answered(Model | list[Data], say('[{"score": 1}]'))
    assert result.output == [Data(1)]


async def test_a_check_of_the_type_may_raise_anything():
    @dataclass
    class Picky:
        score: int

        def __post_init__(self):
            assert self.score > 5, "too low"

    with pytest.raises(InvalidOutputError, match="too low"):
        await answered(Picky, say('{"score": 1}'))


async def test_a_type_is_sent_as_a_strict_schema():
    result, request = await answered(Tree, say('{"children": [{"children": []}]}'))
    assert (result.output, request.body["text"]["format"]["strict"]) == (Tree([Tree()]), True)


@pytest.mark.parametrize("output", [{"type": "whole"}, {"$ref": "#/$defs/none"}, Thread, "Data"])
async def test_a_bad_schema_is_refused(output):
    with pytest.raises(InputError, match="output"):
        await answered(output)


async def test_a_remote_ref_is_never_fetched(workspace):
    (path := workspace / "score.json").write_text('{"type": "integer"}')
    with pytest.raises(InputError, match=r"define it under \$defs"):
        await answered({"properties": {"score": {"$ref": path.as_uri()}}})
