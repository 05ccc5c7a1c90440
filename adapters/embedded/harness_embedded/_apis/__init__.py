"""The model APIs: how each spells a request, and how to read its stream. No I/O."""

from harness_embedded._apis._api import Api, Request, effort
from harness_embedded._apis._completions import Completions
from harness_embedded._apis._encoded import Encoded
from harness_embedded._apis._messages import Messages
from harness_embedded._apis._models import LEVELS
from harness_embedded._apis._reader import Json, Reader
from harness_embedded._apis._responses import Responses

APIS: dict[str, Api] = {
    "openai-responses": Responses(),
    "openai-completions": Completions(),
    "anthropic-messages": Messages(),
}

__all__ = ["APIS", "LEVELS", "Api", "Encoded", "Json", "Reader", "Request", "effort"]
