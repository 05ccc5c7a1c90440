"""The content of a `session/prompt`."""

from collections.abc import Sequence

from harness_protocol import Attempt, Entry, prompt_with_history

# An agent takes a prompt that starts with one of these for a command of its own.
_COMMAND_MARKS = ("/", "$", "!")


def prompt_blocks(
    attempt: Attempt, history: Sequence[Entry], instructions: str | None
) -> list[dict[str, str]]:
    """`instructions` is None if the agent has them already, and empty to withdraw them."""
    text = prompt_with_history(attempt.prompt, history)
    if not history and (instructions is not None or text.lstrip().startswith(_COMMAND_MARKS)):
        text = f"The user's new message:\n{text}"
    if instructions:
        text = (
            "Follow these instructions from now on, in place of any that were given this way.\n"
            f"<instructions>\n{instructions}\n</instructions>\n\n{text}"
        )
    elif instructions is not None:
        text = f"The earlier <instructions> no longer apply.\n\n{text}"
    images = ({"type": "image", "data": i.base64, "mimeType": i.mime_type} for i in attempt.images)
    return [{"type": "text", "text": text}, *images]
