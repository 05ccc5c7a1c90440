"""What a docstring tells the model, in the Google, NumPy, Sphinx or Epydoc style."""

import re

_PARAMETERS = re.compile(
    r"""
      ^(?:Args|Arguments|Parameters|Params):[ ]*\n (?:[ ].*\n|\n)*
    | ^(?:Other[ ])?(?:Args|Arguments|Parameters|Params)\n-+\n (?:(?!.+\n-{3}).*\n)*
    | ^[:@](?:param|parameter|arg|argument|key|keyword|type)[ ].*\n (?:[ ].*\n)*
    """,
    re.MULTILINE | re.VERBOSE,
)


def read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """All that it says apart from the parameters, and what it says of each of those."""
    import docstring_parser

    notes = {
        name.strip(): " ".join(parameter.description.split())
        for parameter in docstring_parser.parse(docstring).params
        for name in parameter.arg_name.split(",")
        if parameter.description
    }
    return _PARAMETERS.sub("", f"{docstring}\n").strip() if notes else docstring, notes
