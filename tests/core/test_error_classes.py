"""The class of an error follows from evidence, and is `other` without any."""

import json
import smtplib
import sqlite3
import subprocess
import sys
import urllib.request
from pathlib import Path

import botocore.exceptions
import httpx
import pytest
import requests
from fastapi import HTTPException
from google.genai import errors as gemini

from runwatch._capture.errors import describe
from runwatch._model.events import Error
from runwatch_processors.core.error_classes import classify
from tests.support.builders import Trace
from tests.support.processes import ROOT, environment, free_port
from tests.support.stream import assemble

MISLEADING = "Error code: 429 - rate limit exceeded, timed out, connection refused, 403 Forbidden"


def reviewed_table():
    table = {}
    for line in (Path(__file__).parent.parent / "data" / "exception_classes.txt").read_text().splitlines():
        if line.startswith("["):
            results = tuple(line.strip("[]").split())
        elif line and not line.startswith("#"):
            module, names = line.split(":")
            table |= {f"{module}.{name}": results for name in names.split()}
    return table


def result(**evidence):
    plain, misled = (classify(Error(message=message, **evidence)) for message in ("", MISLEADING))
    return "message" if (plain, misled) == ("other", "rate_limit") else plain if plain == misled else "misled"


def test_every_exception_of_the_standard_library_and_our_dependencies_has_its_reviewed_class():
    command = [sys.executable, "-m", "tests.support.exception_walk"]
    printed = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True, check=True).stdout
    table, found, expected = reviewed_table(), {}, {}
    for classes in map(json.loads, printed.splitlines()):
        qualified, name = classes[0], classes[0].rpartition(".")[2]
        found[qualified] = result(type=name, classes=classes), result(type=qualified), result(type=name)
        of_bases = (table[base][0] for base in classes[1:] if base in table)
        inherited = next((one for one in of_bases if one not in ("other", "message")), "other")
        expected[qualified] = table.get(qualified, (inherited, "other", "other"))
    assert len(found) > 2000
    assert table.keys() - found.keys() == set()
    assert {name: results for name, results in found.items() if results != expected[name]} == {}


@pytest.mark.parametrize(
    ("status", "error_type", "message", "expected"),
    [
        (429, "HTTPError", "the connection timed out", "rate_limit"),
        (401, "", "", "auth"),
        (403, "", "", "auth"),
        (504, "", "", "timeout"),
        (529, "", "", "server_error"),
        (404, "", "", "bad_request"),
        (409, "HTTPError", "409 Conflict", "other"),
        (499, "CANCELLED", "The operation was cancelled.", "other"),
        (402, "HTTPError", "Insufficient credits", "rate_limit"),
        (403, "HTTPError", "API rate limit exceeded for user ID 1.", "rate_limit"),
        (400, "BadRequestError", "This model's maximum context length is 128000 tokens", "context_length"),
        (400, "", "prompt is too long: 250000 tokens > 200000 maximum", "context_length"),
        (400, "invalid_request_error", "Your input exceeds the context window of this model.", "context_length"),
        (400, "ContextWindowExceededError", "", "context_length"),
        (400, "invalid_request_error", "Unknown parameter: 'context_window', 'timeout', 'rate_limit'", "bad_request"),
        (400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key.", "auth"),
        (400, "INVALID_ARGUMENT", "API key expired. Please renew the API key.", "auth"),
        (400, "ThrottlingException", "Rate exceeded", "rate_limit"),
        # An error in a stream has no status.
        (None, "overloaded_error", "Overloaded", "server_error"),
        (None, "rate_limit_exceeded", "", "rate_limit"),
        (None, "throttlingException", "", "rate_limit"),
        (None, "APIError", "The server had an error while processing your request.", "server_error"),
        (None, "APIConnectionError", "rate limit", "network"),
        (None, "HTTPError", "503 Server Error: oops for url", "server_error"),
        (None, "google.genai.errors.ClientError", "400 INVALID_ARGUMENT. {'message': 'API key not valid.'}", "auth"),
        (None, "ClientError", "An error occurred (ThrottlingException) when calling the Converse", "rate_limit"),
        (None, "ModelHTTPError", "status_code: 503, model_name: gpt-4o", "server_error"),
        (None, "_OTHER", "Read timed out.", "timeout"),
        # OpenTelemetry for Node gives an error's code as its type.
        (None, "ENOTFOUND", "getaddrinfo ENOTFOUND api.example.com", "network"),
        (None, "UND_ERR_CONNECT_TIMEOUT", "", "timeout"),
        (None, "ENOENT", "no such file or directory, open 'timed out'", "other"),
        (None, "EACCES", "permission denied", "other"),
        (None, "ERR_MODULE_NOT_FOUND", "Cannot find package 'rate-limit'", "other"),
        (None, "AI_RetryError", "Failed after 3 attempts. Last error: Rate limit reached for gpt-4o", "rate_limit"),
        # The program's own words.
        (None, "Exception", "Error code: 429 - slow down", "other"),
        (None, "RuntimeError", "Incorrect API key provided", "other"),
        (None, "ExitStatus", "Exit status 2. unknown option: connection timeout", "other"),
        (None, "TimeoutConfigError", "", "other"),
        (None, "NetworkXError", "", "other"),
    ],
)
def test_a_status_comes_first_then_a_type_then_a_providers_message(status, error_type, message, expected):
    assert classify(Error(http_status=status, type=error_type, message=message)) == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("403 Forbidden", "auth"),
        ("GET /mail: 401 Unauthorized for user u-17", "auth"),
        ("HTTP 502", "server_error"),
        ("Request failed with status code 429", "rate_limit"),
        ("Rate limit exceeded", "rate_limit"),
        ("Read timed out.", "timeout"),
        ("timeout of 5000ms exceeded", "timeout"),
        ("connect ECONNREFUSED 127.0.0.1:80", "network"),
        ("openai.RateLimitError: slow down", "rate_limit"),
        ("row 429 is empty", "other"),
        ("exit status 404", "other"),
        ("cannot open http://500.example.com/429", "other"),
        ("no such table: rate_limits", "other"),
        ("Command '['fetch', '--timeout', '60']' returned non-zero exit status 1.", "other"),
        ("timeout must be positive", "other"),
        ("No module named 'authentication'", "other"),
        ("No such file or directory: 'logs/timed-out.txt'", "other"),
        ("KeyError: 'timed out'", "other"),
        ("ValueError('403 Forbidden')", "other"),
    ],
)
def test_a_message_without_a_type_is_read_by_whole_phrases(message, expected):
    assert classify(Error(message=message)) == expected


def raised_by(action, *arguments):
    with pytest.raises(BaseException) as caught:
        action(*arguments)
    return caught.value


def aws_error(status, code, message):
    reply = {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return botocore.exceptions.ClientError(reply, "Converse")


class OrderError(Exception):
    code = status = 404


class CarrierGone(ConnectionError):
    pass


@pytest.mark.parametrize(
    ("exception", "expected"),
    [
        (lambda: raised_by(open, "/no/such/file"), "other"),
        (lambda: raised_by(__import__, "no_such_module"), "other"),
        (lambda: raised_by(sqlite3.connect(":memory:").execute, "SELECT * FROM rate_limits"), "other"),
        (lambda: raised_by(subprocess.check_call, ["false", "--timeout", "60"]), "other"),
        (lambda: PermissionError(13, "Permission denied"), "other"),
        (lambda: SystemExit(404), "other"),
        (lambda: OrderError(), "other"),
        (lambda: smtplib.SMTPDataError(554, "rejected"), "other"),
        (lambda: HTTPException(500), "other"),
        (lambda: CarrierGone(), "network"),
        (lambda: raised_by(urllib.request.urlopen, f"http://127.0.0.1:{free_port()}"), "network"),
        (lambda: raised_by(urllib.request.urlopen, "nonsense://here"), "other"),
        (lambda: aws_error(503, "Unheard", "Later"), "server_error"),
        (lambda: aws_error(400, "ThrottlingException", "Rate exceeded"), "rate_limit"),
        (lambda: aws_error(400, "ValidationException", "Input is too long for requested model."), "context_length"),
        (lambda: gemini.ClientError(400, {"error": {"message": "API key not valid."}}), "auth"),
        (lambda: ExceptionGroup("tasks", [TimeoutError(), TimeoutError()]), "timeout"),
        (lambda: ExceptionGroup("tasks", [TimeoutError(), KeyError()]), "other"),
        (lambda: ExceptionGroup("tasks", [aws_error(429, "A", ""), aws_error(500, "B", "")]), "other"),
    ],
)
def test_the_sdk_gives_the_evidence_of_a_real_exception(exception, expected):
    assert classify(describe(exception())) == expected


@pytest.mark.parametrize(
    "get", [urllib.request.urlopen, *(lambda url, c=c: c.get(url).raise_for_status() for c in (httpx, requests))]
)
def test_each_clients_status_is_found(model, get):
    model.statuses = [403]
    error = describe(raised_by(get, model.url))
    assert (error.http_status, classify(error)) == (403, "auth")


@pytest.mark.parametrize(
    ("handler", "expected"),
    [
        ("raise RuntimeError('no summary') from error", "rate_limit"),
        ("raise RuntimeError('no summary')", "rate_limit"),
        ("{}['fallback']", "other"),
        ("json.loads('')", "other"),
    ],
)
def test_an_error_has_the_class_of_one_that_it_replaces_but_a_bug_in_a_handler_does_not(handler, expected):
    code = f"try:\n    raise limited\nexcept Exception as error:\n    {handler}"
    names = {"limited": aws_error(429, "ThrottlingException", ""), "json": json}
    assert classify(describe(raised_by(exec, code, names))) == expected


def test_a_type_that_the_sdk_sets_itself_counts_before_the_classes():
    assert classify(Error(type="TimeoutError", classes=["asyncio.exceptions.CancelledError"])) == "timeout"


@pytest.mark.parametrize(("error_type", "unpriced"), [("openai.APIError", 0), ("sqlite3.OperationalError", 1)])
def test_only_a_real_refusal_makes_a_call_free(error_type, unpriced):
    call = Trace().call("gpt", error=Error(type=error_type, message="rate limit exceeded"))
    assert assemble(call).unpriced_calls == unpriced
