import json

import pytest

from harness_protocol.provider_errors import ProviderError, refused_part

LLAMA_OVERFLOW = {
    "error": {
        "code": 400,
        "message": "request (6031 tokens) exceeds the available context size (2048 tokens)",
        "type": "exceed_context_size_error",
    }
}


def body(message, **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("error", "status", "kind"),
    [
        (LLAMA_OVERFLOW, 400, "context_overflow"),
        (body("Context size has been exceeded.", type="server_error"), 500, "context_overflow"),
        (body("Input is too long for requested model."), 400, "context_overflow"),
        ({"error": "the input length exceeds the context length"}, 500, "context_overflow"),
        ({"message": "This model's maximum context length is 8"}, 400, "context_overflow"),
        (body("image input is not supported - hint: mmproj", type="server_error"), 500, "model"),
        (body("tools param requires --jinja flag", type="server_error"), 500, "model"),
        (body("The image service is down", type="server_error"), 500, "overloaded"),
        (body("Reduce the length of the messages or wait"), 429, "rate_limit"),
        (body("No credit", code="insufficient_quota"), 429, "usage_limit"),
        (body("model not found", type="api_error"), 404, "model"),
        (body("Overloaded", type="overloaded_error"), None, "overloaded"),
        ([body("API key not valid.", code=400)], None, "auth"),
        ("<html>Bad gateway</html>", 502, "overloaded"),
    ],
)  # fmt: skip
def test_an_error_has_one_kind_whether_it_is_decoded_or_quoted(error, status, kind):
    quoted = f"unexpected status: {json.dumps(error)}, url: somewhere"
    assert ProviderError.read(error, status).kind.kind == kind
    assert ProviderError.read(quoted, status).kind.kind == kind


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (f"API Error: 400 {json.dumps(LLAMA_OVERFLOW)}", LLAMA_OVERFLOW["error"]["message"]),
        (body("No.", code="invalid_encrypted_content"), "No. (invalid_encrypted_content)"),
        (body("Two\n lines", type="invalid_request_error"), "Two lines"),
        (body("Provider error", metadata={"raw": json.dumps(body("The cause"))}), "The cause"),
        (body('Bad schema {"type": "text"}'), 'Bad schema {"type": "text"}'),
        ("{" * 100_000, "{" * 2000),
        (None, "no reason"),
    ],
    ids=range(7),
)
def test_the_text_is_the_providers_own_sentence(error, text):
    assert str(ProviderError.read(error)) == text


@pytest.mark.parametrize(
    ("message", "part"),
    [
        ("The encrypted content for item rs_68a could not be verified.", "reasoning"),
        ("messages.1.content.0: Invalid `signature` in `thinking` block", "reasoning"),
        ("Function call is missing a thought_signature", "reasoning"),
        ("messages.0.content.1.image.source.base64: image exceeds 5 MB maximum", "media"),
        ("unknown variant `image_url`, expected `text`", "media"),
        ("The model `imagine-1` does not exist", None),
        ('model "llama3.2-vision" not found, try pulling it first', None),
    ],
)
def test_the_refused_part_is_read_from_the_message(message, part):
    assert refused_part(message) == part
