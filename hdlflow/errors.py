"""The exception for invalid input, and the redaction of credentials in messages."""

import re

# A password before the host name, or the signature of a presigned URL.
CREDENTIALS_PATTERN = re.compile(
    r"(?<=://)[^/@\s:]*:\S*(?=@)|(?<=[?&])[\w-]*(?:signature|credential|token|password)=[^&\s]+",
    re.IGNORECASE,
)


class InputError(ValueError):
    """Invalid data or options. The command line prints the message without a traceback."""


def redact_credentials(message: object) -> str:
    """Return `message` as text, with passwords and signatures replaced by `***`."""
    return CREDENTIALS_PATTERN.sub("***", str(message))
