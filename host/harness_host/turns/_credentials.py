"""Asking the caller's `credentials` function for a turn's API key."""

from harness_host._handlers import Credentials
from harness_host.plugins._hooks import call_user_code
from harness_host.selection._routes import is_header_text
from harness_protocol import plain_text
from harness_protocol.errors import AuthError, HostError
from harness_protocol.hooks import TurnContext


async def fetch_key(credentials: Credentials, context: TurnContext) -> str | None:
    """The turn's own key, or None for the config's. Raises a `HostError`, usually `AuthError`.

    Only None means the config's key. After any mistake, that key would pay for a tenant's turn.
    """
    try:
        key = await call_user_code(credentials, context)
    except HostError:
        raise
    except Exception as error:
        raise AuthError(
            f"credentials raised {type(error).__name__}: {plain_text(error)}"
        ) from error
    if key is None:
        return None
    if not isinstance(key, str):
        problem = f"a value of type {type(key).__name__}"
    elif not (key := key.strip()):
        problem = "an empty key"
    elif not is_header_text(key):
        problem = "a key that is not one line of ASCII"
    else:
        return key
    raise AuthError(f"credentials returned {problem}; return the key, or None for the config's")
