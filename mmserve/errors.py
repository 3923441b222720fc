"""Errors, typed by whose fault they are.

What a request caused is a 4xx, because clients and routers retry a 5xx and would carry the fault
to every replica. What it did not cause is a 429 or a 503.
"""

from mmserve.settings import Settings, flag_of


class StartupError(Exception):
    """The server cannot run as configured. The message says what to change."""


class NoStandby(Exception):
    """The server can run only without a keeper and a standby. The message says why."""


class RequestError(Exception):
    """Ends one request, and says why to its sender."""

    status = 500
    kind = "server_error"

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field
        self.logged_field = field
        """Without the names in it that the client made up."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles without `__init__`, whose arguments differ between the kinds."""
        return type(self).__new__, (type(self), *self.args), self.__dict__

    def drop_frames(self) -> None:
        """They hold the request's body, and often this error too: a cycle that would linger."""
        self.__traceback__ = self.__context__ = self.__cause__ = None

    @property
    def is_retryable(self) -> bool:
        return self.status in (429, 503)


class InternalError(RequestError):
    def __init__(self) -> None:
        super().__init__("an internal error; the server's log has the cause")


class InvalidRequest(RequestError):
    status = 400
    kind = "invalid_request_error"

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message, field)


class OverLimit(InvalidRequest):
    def __init__(self, field: str, amount: str, settings: Settings, option: str) -> None:
        limit = getattr(settings, option)
        super().__init__(field, f"{amount}, but the limit is {limit} ({flag_of(option)})")


class ContextOverflow(InvalidRequest):
    def __init__(self, field: str, message: str, tokens: int) -> None:
        # LiteLLM and LangChain know an overflow by OpenAI's sentence and by its code.
        known = f"This model's maximum context length is {tokens} tokens (context_length_exceeded)"
        super().__init__(field, f"{message}. {known}")


class Unauthorized(RequestError):
    status = 401
    kind = "authentication_error"


class Forbidden(RequestError):
    status = 403
    kind = "permission_error"


class SlowClient(RequestError):
    status = 408
    kind = "timeout_error"


class BodyTooLarge(RequestError):
    status = 413
    kind = "invalid_request_error"


class HeadTooLarge(RequestError):
    status = 431
    kind = "invalid_request_error"


class Convicted(RequestError):
    """The request makes a healthy engine fail, also when it runs alone."""

    status = 422
    kind = "request_fault_error"


class InvalidAnswer(Convicted):
    """The answer breaks a part of its schema that no grammar could enforce."""

    kind = "invalid_answer_error"


class Overloaded(RequestError):
    status = 429
    kind = "overloaded_error"


class Unavailable(RequestError):
    status = 503
    kind = "unavailable_error"
