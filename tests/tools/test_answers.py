import pytest

from harness_protocol import Question, parse_answers
from puppet import Puppet, host_of


def questions(count):
    return [Question(id=id, question=f"What is {id}?") for id in "abc"[:count]]


@pytest.mark.parametrize(
    ("reply", "answers"),
    [
        ("\nhello", ["", "hello"]),
        ("\r\nhello\r\n", ["", "hello"]),
        ("\nhello\n", ["", "hello"]),
        ("\nhello\n \n\n", ["", "hello"]),
        (" \t\nhello", ["", "hello"]),
        ("hello\n", ["hello", ""]),
        ("\n", ["", ""]),
        ("x\n\nz", ["x", "", "z"]),
        ("\n\nz\n", ["", "", "z"]),
        ("\ny", ["", "y", ""]),
        ("1.\n2. hello", ["", "hello"]),
        ("1) x\n2)\n3) z", ["x", "", "z"]),
        ("1. x\n3. ", ["x", "", ""]),
        ("a:\nhello", ["", "hello"]),
        ("\n1: hello", ["hello", ""]),
        ("a: x\n\nz", ["x", "", "z"]),
        ("2.\ny", ["2.", "y"]),
        ("x\n\ny", ["x", "y"]),
        ("\nx\ny\n", ["x", "y"]),
        ("x\n\ny\n\nz", ["x", "y", "z"]),
        ("\nhello", ["hello"]),
    ],
)
def test_a_blank_line_skips_its_question_unless_it_only_sets_answers_apart(reply, answers):
    parsed = parse_answers(questions(len(answers)), reply)
    assert list(parsed.values()) == [[text] if text else [] for text in answers]


@pytest.mark.anyio
async def test_a_harness_gets_no_answer_to_a_skipped_question():
    got = []

    async def ask(request):
        return "\nhello"

    async def play(attempt, host):
        got.append(await host.ask(questions(2)))

    async with host_of(Puppet(play), ask=ask) as host:
        await host.run("hi")
    assert got == [{"a": [], "b": ["hello"]}]
