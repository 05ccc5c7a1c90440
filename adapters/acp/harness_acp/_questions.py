"""An agent's `elicitation/create`, as questions for the host's `ask`."""

from msgspec.structs import replace

from harness_acp._wire import Elicitation
from harness_protocol import Answers, Approval, HostLink, Question
from harness_protocol.forms import Form, form_content, form_questions

_DECLINED = {"action": "decline"}
_CODEX_OTHER = "None of the above"


async def elicit(request: Elicitation, host: HostLink) -> object:
    """Put a form to a person, and return the reply for the agent."""
    if (form := request.requested_schema) is None:
        return _DECLINED  # We offer only forms.
    if not form.properties:  # With nothing to fill in, it asks for consent.
        consents = await host.approve(Approval(tool="elicitation", reason=request.message))
        return {"action": "accept", "content": {}} if consents else _DECLINED
    others = _other_fields(form)
    questions = _questions(form, request.message, others)
    answers = await host.ask(questions)
    for question in questions:
        if question.is_other:
            answers |= _split(answers[question.id], question, others[question.id])
    content = form_content(form, answers)
    return _DECLINED if content is None else {"action": "accept", "content": content}


def _other_fields(form: Form) -> dict[str, str]:
    """The field that takes free text in place of a choice, by the field that has the choices.

    A form cannot offer both in one field, so the official adapters each add a second one.
    """
    others = {}
    for name, field in form.properties.items():
        match field.meta:
            case {"codex": {"role": "user_note", "questionId": str(chosen)}}:
                others[chosen] = name
            case _ if field.title == "Other" and name.endswith("_custom"):
                others[name.removesuffix("_custom")] = name
    return {chosen: other for chosen, other in others.items() if chosen in form.properties}


def _questions(form: Form, message: str, others: dict[str, str]) -> list[Question]:
    asked = [q for q in form_questions(form, header=message) if q.id not in others.values()]
    questions = []
    for question in asked:
        field = form.properties[question.id]
        match field.meta:
            case {"codex": {"isSecret": secret}} if field.title:
                text, header = field.title, field.description
                question = replace(question, question=text, header=header, is_secret=bool(secret))
            case _ if len(asked) == 1 and not field.description:
                question = replace(question, question=message, header=field.title)
        questions.append(replace(question, is_other=question.id in others))
    return questions


def _split(given: list[str], question: Question, other: str) -> Answers:
    """Share out an answer between the field with the choices and the one for free text."""
    labels = [option.label for option in question.options]
    chosen = [answer for answer in given if answer in labels]
    typed = ", ".join(answer for answer in given if answer not in labels)
    if typed and not chosen and _CODEX_OTHER in labels:
        chosen = [_CODEX_OTHER]
    return {question.id: chosen, other: [typed] if typed else []}
