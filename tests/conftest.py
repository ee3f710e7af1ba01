import os
import sys
import uuid
from contextlib import closing

import msgspec
import pytest
from hypothesis import HealthCheck, settings

from runwatch_sinks.clickhouse import schema
from runwatch_sinks.clickhouse.connection import Address, Connection
from scripts.kafka import missing_programs
from tests.support import clickhouse_http
from tests.support.deployments import Embedded, OnKafka
from tests.support.fake_model import FakeModel
from tests.support.processes import ROOT, Process, accepts, free_port

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

REAL_CLICKHOUSE = os.environ.get("RUNWATCH_TEST_CLICKHOUSE", "").rstrip("/")
# A broker of the tests does too little to repay the CPU that the optimizing compiler takes.
_QUICK_JVM = {"JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1"}


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file on one worker, and all tests of the shared Kafka deployment on one, so that it starts once."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        is_shared = "on_kafka" in item.fixturenames or (
            params.get("deployment") == "on_kafka" and not hasattr(item.module, "deployment")
        )
        item.add_marker(pytest.mark.xdist_group("on_kafka" if is_shared else item.module.__name__))


def pytest_sessionfinish(session):
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped")
    if skipped and session.config.getoption("--no-skips"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """Tests see none of the user's settings, and send nothing to a runwatch that the user has running."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith(("RUNWATCH_", "OTEL_", "LANGSMITH_", "LANGCHAIN_"))
        ]:
            patch.delenv(name)
        patch.setenv("RUNWATCH_URL", f"http://127.0.0.1:{free_port()}")
        patch.delenv("TRACEPARENT", raising=False)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each of hundreds of processes compiles runwatch
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        yield


@pytest.fixture
def model():
    with FakeModel() as fake:
        yield fake


def broker_process(folder, *settings):
    """An Apache Kafka broker, not yet started."""
    if missing := missing_programs():
        pytest.skip(f"Kafka needs {' and '.join(missing)}. On Debian: apt-get install default-jre-headless maven")
    port = free_port()
    command = [sys.executable, ROOT / "scripts/kafka.py", "--port", port, "--data", folder]
    process = Process(
        [*command, *(f"--set={one}" for one in settings)], folder / "log", lambda: accepts(port), **_QUICK_JVM
    )
    process.address = f"127.0.0.1:{port}"
    return process


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    process = broker_process(tmp_path_factory.mktemp("kafka"))
    try:
        yield process.start()
    finally:
        process.stop()


@pytest.fixture(scope="session")
def kafka(broker):
    return broker.address


def clickhouse_process(folder):
    """The engine behind HTTP, not yet started, and its address."""
    port = free_port()
    command = [sys.executable, "-m", clickhouse_http.__name__, folder / "engine", port]
    # A zone far from UTC shows up any time that depends on the server's.
    process = Process(command, folder / "clickhouse.log", lambda: accepts(port), TZ="Asia/Tokyo")
    return process, clickhouse_http.url(port)


@pytest.fixture(scope="session")
def clickhouse(tmp_path_factory):
    """The address of ClickHouse over HTTP, without a database."""
    if REAL_CLICKHOUSE:
        yield REAL_CLICKHOUSE
        return
    process, url = clickhouse_process(tmp_path_factory.mktemp("clickhouse"))
    try:
        process.start()
        yield url
    finally:
        process.stop()


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """The address of the engine in this process, which can have only one."""
    address = (
        Address.of_server(REAL_CLICKHOUSE) if REAL_CLICKHOUSE else Address.of_folder(tmp_path_factory.mktemp("chdb"))
    )
    with closing(Connection(address)):
        yield address


@pytest.fixture
def empty_database(engine):
    address = msgspec.structs.replace(engine, database=f"test_{uuid.uuid4().hex[:8]}")
    with closing(Connection(address, create=True)) as connection:
        yield connection
        connection.execute(f"DROP DATABASE {address.database}")


@pytest.fixture
def database(empty_database):
    schema.migrate(empty_database)
    return empty_database


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("up"), TZ="America/New_York") as deployment:
        yield deployment


@pytest.fixture(scope="session")
def on_kafka(tmp_path_factory, kafka, clickhouse):
    with OnKafka(tmp_path_factory.mktemp("roles"), kafka, clickhouse, TZ="America/New_York") as deployment:
        yield deployment


@pytest.fixture(params=["embedded", "on_kafka"])
def deployment(request):
    """Shared by all tests, so each looks only at its own runs."""
    return request.getfixturevalue(request.param)
