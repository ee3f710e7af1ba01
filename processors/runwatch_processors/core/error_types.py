"""Classifies an error by the name of its type: an exception class, a provider's error code or a Node.js error code.

A name is matched whole, or by its last whole words. A substring that happens to be inside it does not count.
"""

import re
from functools import lru_cache

LONGEST_NAME = 256


def _names(**by_class: str) -> dict[str, str]:
    return {name: error_class for error_class, names in by_class.items() for name in names.split()}


# These names mean the same in every package.
_NAMES = _names(
    rate_limit="RESOURCE_EXHAUSTED insufficient_quota billing_error ModelQuotaExceededError "
    "ServiceQuotaExceededException",
    auth="UNAUTHENTICATED PERMISSION_DENIED permission_error invalid_api_key PermissionDeniedError UnauthorizedError "
    "ForbiddenError AccessDeniedException ExpiredTokenException UnrecognizedClientException NoCredentialsError "
    "PartialCredentialsError NoAuthTokenError UnauthorizedSSOTokenError DefaultCredentialsError AI_LoadAPIKeyError "
    "ModelPermissionDeniedError OpenAIPermissionDeniedError LangSmithAuthError",
    timeout="ETIMEDOUT ESOCKETTIMEDOUT TimeoutExpired SoftTimeLimitExceeded TimeLimitExceeded",
    network="ConnectionRefusedError ConnectionResetError ConnectionAbortedError gaierror herror "
    "ConnectError NetworkError ProxyError RemoteProtocolError RemoteDisconnected ServerDisconnectedError "
    "ClientConnectorError ClientConnectorDNSError ClientConnectorCertificateError ClientConnectorSSLError "
    "ClientConnectionResetError ChunkedEncodingError ConnectionClosedError SMTPConnectError SMTPServerDisconnected "
    "SSLError SSLCertVerificationError SSLEOFError SSLSyscallError SSLZeroReturnError ConnectException "
    "UnknownHostException ECONNREFUSED ECONNRESET ENOTFOUND EAI_AGAIN EHOSTUNREACH ENETUNREACH UND_ERR_SOCKET",
    bad_request="INVALID_ARGUMENT NOT_FOUND invalid_request_error not_found_error model_not_found request_too_large "
    "BadRequestError UnprocessableEntityError ModelNotFoundError ModelInvalidRequestError OpenAIInvalidRequestError "
    "OpenAIModelNotFoundError",
    server_error="UNAVAILABLE INTERNAL api_error server_error overloaded_error InternalServerError OverloadedError "
    "ServiceUnavailableError BadGatewayError InternalServerException ServiceUnavailableException ModelServerError "
    "ModelOverloadedError ModelUnavailableError",
)
# These names count only in the client libraries of `_CLIENTS`. They mean something else in other packages, as in
# `tarfile.ReadError`, `psutil.AccessDenied` and `griffe.NameResolutionError`.
_NAMES_IN_CLIENTS = _names(
    rate_limit="ResourceExhausted",
    auth="PermissionDenied Unauthenticated Unauthorized Forbidden AccessDenied",
    network="ReadError WriteError NameResolutionError IncompleteRead",
    bad_request="BadRequest InvalidArgument InvalidRequestError NotFound NotFoundError ValidationException "
    "ResourceNotFoundException",
    server_error="ServerError ServiceUnavailable BadGateway",
)
_CLIENTS = re.compile(
    r"(openai|anthropic|botocore|cohere|groq|litellm|mistralai|ollama|together|langgraph_sdk|langsmith|google\.genai"
    r"|google\.api_core|httpx2?|httpcore2?|requests|urllib3?|http\.client|aiohttp\.client_exceptions)\."
)
# A web framework raises these exceptions to send its own response. They say nothing about a call that the agent made.
_SERVERS = re.compile(r"(starlette|fastapi|werkzeug|django|rest_framework|litestar|sanic|aiohttp\.web\w*|faust\.web)\.")
# Each library adds its own prefix to these endings: NodeTimeoutError, OpenAIRateLimitError, rate_limit_exceeded.
_ENDINGS = {
    "context_length": r"context (overflow|(length|window) exceeded)",
    "rate_limit": r"rate ?limit(ed| exceeded)?|too many requests|throttling",
    "auth": r"authentication( failed)?",
    "timeout": r"time ?out|timed out|deadline exceeded",
    "network": r"connection (error|exception)",
}
_ENDS_WITH = {name: re.compile(rf"\b({ending})( error| exception)?$") for name, ending in _ENDINGS.items()}
# These words mark an error about a setting, as in InvalidSessionTimeout.
_ABOUT_A_SETTING = frozenset({"invalid", "missing", "no", "unknown", "unsupported"})
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

# These types say only that a server or a client reported an error. The details are in the message.
_REPORT = re.compile(
    r"(?!FastAPI)\w*(API|Api|HTTP|Http)(Status|Call)?Error|HttpResponseError|AI_RetryError|AxiosError|URLError"
    r"|ChatGoogleGenerativeAIError|OpenAIError"
)
_REPORT_IN_CLIENTS = re.compile(r"(Client|ClientResponse|EventStream|MaxRetry|Response)Error|ValidationException")
_PROVIDERS_CODE = re.compile(r"[a-z]+(_[a-z]+)*_(error|exceeded)|FAILED_PRECONDITION")


@lru_cache(maxsize=4096)
def class_of_type(qualified_name: str) -> str | None:
    name = short_name(qualified_name)
    if _SERVERS.match(qualified_name):
        return None
    if name in _NAMES:
        return _NAMES[name]
    if name in _NAMES_IN_CLIENTS and _CLIENTS.match(qualified_name):
        return _NAMES_IN_CLIENTS[name]
    words = [word.lower() for word in _WORD.findall(name)]
    if not _ABOUT_A_SETTING.isdisjoint(words):
        return None
    return next((error_class for error_class, ending in _ENDS_WITH.items() if ending.search(" ".join(words))), None)


def carries_a_report(qualified_name: str) -> bool:
    """Whether the message of such an error is a provider's or a client's account of what went wrong."""
    name = short_name(qualified_name)
    if _REPORT_IN_CLIENTS.fullmatch(name):
        return name == qualified_name or bool(_CLIENTS.match(qualified_name))
    return bool(
        _PROVIDERS_CODE.fullmatch(qualified_name) or (_REPORT.fullmatch(name) and not _SERVERS.match(qualified_name))
    )


def short_name(qualified_name: str) -> str:
    return qualified_name.rpartition(".")[2]
