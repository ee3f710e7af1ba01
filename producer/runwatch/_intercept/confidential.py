"""Requests whose bodies are not recorded, because no name or shape would give away the secrets in them."""

import re
from collections.abc import Mapping
from urllib.parse import SplitResult

WITHHELD = "[withheld, since it may hold secrets]"

# AWS's clients send the first two even when they do not sign, as when they exchange a token for credentials.
_HEADERS = ("amz-sdk-invocation-id", "x-amz-target", "x-vault-token", "x-vault-request", "x-consul-token")
_PRESIGNED = re.compile(r"(^|&)x-amz-signature=", re.IGNORECASE)
_HOSTS = (".vault.azure.net", ".managedhsm.azure.net", "cloudkms.googleapis.com", "iamcredentials.googleapis.com")
_PATHS = re.compile(
    r"/(secrets?|credentials)(/|$)"  # Kubernetes, and the secret stores of Google, Azure and most others
    r"|^/v1/(auth/.+/login|sys/(init|unseal|rekey|generate-root))(/|$)"  # Vault, before the client has a token
    r"|^/latest/(api/token|meta-data|user-data)|^/computeMetadata/|^/metadata/identity/"  # cloud instance metadata
)


def is_confidential(url: SplitResult, headers: Mapping[str, str]) -> bool:
    """Whether the request's and the reply's bodies must be withheld.

    Every AWS service counts, since a secret may be in a parameter, an object, a message or a function's settings.
    """
    return (
        headers.get("authorization", "").startswith(("AWS4-", "AWS "))
        or any(name in headers for name in _HEADERS)
        or (url.hostname or "").endswith(_HOSTS)
        or _PATHS.search(url.path) is not None
        or _PRESIGNED.search(url.query) is not None
    )
