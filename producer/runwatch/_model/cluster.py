"""Kafka's address and credentials. The SDK and the services read the same variables."""

import os
import ssl
from typing import Any

from msgspec import Struct

_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_LIBRDKAFKA_NAMES = {
    "security_protocol": "security.protocol",
    "sasl_mechanism": "sasl.mechanism",
    "username": "sasl.username",
    "password": "sasl.password",
    "ca_file": "ssl.ca.location",
    "cert_file": "ssl.certificate.location",
    "key_file": "ssl.key.location",
    "key_password": "ssl.key.password",
}


class Cluster(Struct, frozen=True):
    """Each field but the first is read from the variable RUNWATCH_KAFKA_<FIELD>."""

    bootstrap: str
    security_protocol: str = "PLAINTEXT"
    sasl_mechanism: str = ""
    username: str = ""
    password: str = ""
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    key_password: str = ""

    def __repr__(self) -> str:
        return self.bootstrap  # this appears in error messages, so it leaves out the credentials

    @classmethod
    def at(cls, address: str) -> "Cluster":
        """Raises ValueError with the name of the variable that is wrong."""
        if "@" in address:
            raise ValueError("Kafka's address may not hold a user or password. Use RUNWATCH_KAFKA_USERNAME instead")
        given = {
            name: text for name in _LIBRDKAFKA_NAMES if (text := os.environ.get(_variable(name), "").strip("\r\n"))
        }
        protocol = given["security_protocol"] = given.get("security_protocol", "PLAINTEXT").upper()
        _require("security_protocol", protocol in _PROTOCOLS, f"it must be one of {', '.join(_PROTOCOLS)}")
        if "SASL" in protocol:
            mechanism = given["sasl_mechanism"] = given.get("sasl_mechanism", "PLAIN").upper()
            _require("sasl_mechanism", mechanism in _MECHANISMS, f"it must be one of {', '.join(_MECHANISMS)}")
            for name in ("username", "password"):
                _require(name, name in given, f"{protocol} needs it")
        for name in given.keys() - {"security_protocol"}:
            needs = "SSL" if name.endswith("_file") or name == "key_password" else "SASL"
            _require(name, needs in protocol, f"it is unused unless {_variable('security_protocol')} has {needs} in it")
            _require(name, not name.endswith("_file") or os.access(given[name], os.R_OK), "the file cannot be read")
        _require("key_file", ("key_file" in given) == ("cert_file" in given), "a certificate and its key go together")
        cluster = cls(address.removeprefix("kafka://").rstrip("/"), **given)
        cluster.tls_context()
        return cluster

    def for_librdkafka(self) -> dict[str, Any]:
        given = {option: getattr(self, name) for name, option in _LIBRDKAFKA_NAMES.items() if getattr(self, name)}
        return {"bootstrap.servers": self.bootstrap} | given

    def tls_context(self) -> ssl.SSLContext | None:
        if "SSL" not in self.security_protocol:
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca_file or None)
        except ssl.SSLError:
            raise ValueError(f"{_variable('ca_file')} is wrong: it holds no certificate in PEM form") from None
        try:
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file, self.key_password)
        except ssl.SSLError:
            fault = f"it must be the certificate's key in PEM form, which {_variable('key_password')} opens"
            raise ValueError(f"{_variable('key_file')} is wrong: {fault}") from None
        return context


def _variable(name: str) -> str:
    return f"RUNWATCH_KAFKA_{name.upper()}"


def _require(name: str, holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(f"{_variable(name)} is wrong: {fault}")
