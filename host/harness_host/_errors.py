"""The causes of one kind of error that a front tells apart, as HTTP does with its statuses."""

from harness_protocol.errors import BudgetError, InputError


class NotFoundError(InputError):
    """There is no such turn, request or session."""


class ForbiddenError(InputError):
    """A remote caller has named a session, a field, a model or a method that it may not use."""


class ConflictError(InputError):
    """The call is well formed, but does not fit what is stored, such as a key that is taken."""


class TokenBudgetError(BudgetError):
    """The host stopped a turn at its `max_tokens`."""


class CallBudgetError(BudgetError):
    """The host stopped a turn at its `max_tool_calls`."""
