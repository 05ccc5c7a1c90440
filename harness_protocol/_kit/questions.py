"""Putting a runtime's questions to a person, and reading the reply."""

import re
from collections.abc import Mapping, Sequence

from harness_protocol._data.content import Answers, Question

Reply = str | Mapping[str, str | Sequence[str]]


def format_questions(questions: Sequence[Question]) -> str:
    """The questions as one plain-text message, which `parse_answers` can read the reply to."""
    several = len(questions) > 1
    blocks = [_format(q, f"{n}. " if several else "") for n, q in enumerate(questions, 1)]
    if several:
        blocks.append("Answer one question on each line.")
    return "\n\n".join(blocks)


def parse_answers(questions: Sequence[Question], reply: Reply) -> Answers:
    """Turn option numbers, labels and free text into answers by question id.

    A question with no valid answer gets an empty list.

    A text reply to several questions has one line for each: in order, or as `key: value` with the
    question's id, header, text or number as the key. With as many lines as questions, a blank line
    skips its question, as does a line with only the question's number, such as `2.`.
    """
    if isinstance(reply, str):
        reply = {questions[0].id: reply} if len(questions) == 1 else _by_line(questions, reply)
    answers = {}
    for question in questions:
        given = reply.get(question.id)
        parts = () if given is None else given if isinstance(given, list | tuple) else [given]
        found = [answer for part in parts for answer in _resolve(question, str(part))]
        answers[question.id] = list(dict.fromkeys(found))
    return answers


def _format(question: Question, number: str) -> str:
    lines = (number + "\n".join(filter(None, (question.header, question.question)))).split("\n")
    if question.is_secret:
        lines.append("The answer is a secret: others may see what you type here.")
    for n, option in enumerate(question.options, 1):
        about = f" - {option.description}" if option.description else ""
        lines.append(f"  {n}. {option.label}{about}")
    if question.multi_select:
        lines.append("Choose any number, with commas between them.")
    if question.is_other and question.options:
        lines.append("Or answer in your own words.")
    return "\n".join(lines)


def _by_line(questions: Sequence[Question], reply: str) -> dict[str, str]:
    keys: dict[str, str] = {}
    for n, question in enumerate(questions, 1):
        keys[str(n)] = question.id
    for field in ("question", "header", "id"):  # If two keys are equal, the later field wins.
        keys |= {key.lower(): q.id for q in questions if (key := getattr(q, field))}
    names = "|".join(map(re.escape, sorted(keys, key=len, reverse=True)))
    # `2. text` answers question 2, as `format_questions` numbers it. `2:30` is a time, not a key.
    separator = r"(?:(?<=\d)[.)]\s|(?!(?<=\d):\d\d)\s*(?:[:=]|-\s))"
    keyed = re.compile(rf"\s*({names}){separator}(.*)", re.IGNORECASE)
    by_key, by_position = {}, {}
    for position, line in enumerate(_answer_lines(reply, len(questions))):
        if (match := keyed.fullmatch(line)) and match[1].lower() in keys:
            by_key[keys[match[1].lower()]] = match[2]
        elif position < len(questions) and not re.fullmatch(rf"\s*{position + 1}[.)]", line):
            by_position[questions[position].id] = line
    return by_position | by_key


def _answer_lines(reply: str, questions: int) -> list[str]:
    """The lines that take up a question's place.

    A blank line does so if the reply then fits the questions. In a longer reply it only sets the
    answers apart. Blank lines at the end move no answer, so they are not counted.
    """
    lines = reply.splitlines()
    while lines and not lines[-1].strip():
        lines.pop()
    return lines if len(lines) <= questions else [line for line in lines if line.strip()]


def _resolve(question: Question, text: str) -> list[str]:
    if not (text := text.strip()):
        return []
    labels = [option.label for option in question.options]
    if re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= len(labels):
        return [labels[int(text) - 1]]
    if named := [label for label in labels if label.casefold() == text.casefold()]:
        return named[:1]
    if question.multi_select and len(parts := re.split("[,;\n]", text)) > 1:
        return [answer for part in parts for answer in _resolve(question, part)]
    return [text] if question.is_other or not labels else []
