"""Turns obstore's errors into `RemoteError`s with advice. Only their text tells them apart."""

import re

from warmpipe.errors import RemoteError
from warmpipe.keys.explain import printable
from warmpipe.remote.addresses import CloudAddress
from warmpipe.remote.backends.retries import RateLimited, RemoteTimeout, Unsettled
from warmpipe.remote.contract import Access

_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT and AZURE_STORAGE_KEY",
}


def status(error: Exception) -> int | None:
    match = re.search(r"status code: ([0-9]{3})", str(error))
    return int(match[1]) if match else None


def is_missing_bucket(error: Exception) -> bool:
    return bool(re.search("NoSuchBucket|ContainerNotFound", str(error)))


def translate(address: CloudAddress, access: Access, error: Exception) -> RemoteError:
    text, name = str(error), str(address)
    if is_missing_bucket(error):
        return RemoteError(
            f"there is no bucket {address.bucket} for {name}. Check its name and the endpoint, "
            "or create it: warmpipe does not."
        )
    if code := status(error):
        return _refusal(address, access, code, text)
    if "redirect" in text.lower():
        return RemoteError(f"{name} is in another region. Set AWS_REGION to the bucket's.")
    if "TimedOut" in text:
        return RemoteTimeout(name, access.timeout)
    if re.search("error sending request|response body|body error", text):
        return Unsettled(f"the connection to {name} failed ({_quote(text)}).")
    return RemoteError(f"{name} failed: {_quote(text)}. Check {_CREDENTIALS[address.scheme]}.")


def _refusal(address: CloudAddress, access: Access, code: int, text: str) -> RemoteError:
    # The rest of the reply may repeat the request, with its session token.
    words = ": ".join(re.findall(r"<(?:Code|Message)>([^<\n]*)<?", text)[:2])
    said = f"{address} answered {code}{f' ({_quote(words)})' if words else ''}."
    if code in (401, 403):
        return RemoteError(
            f"{said} Check the credentials ({_CREDENTIALS[address.scheme]}) and their rights: "
            "reading needs get and list, and a change needs put and delete."
        )
    if code == 429 or re.search("SlowDown|ServerBusy", words):
        return RateLimited(said, str(address), 0, access)
    if re.search("AuthorizationHeaderMalformed|PermanentRedirect", words):
        return RemoteError(f"{said} Set AWS_REGION to the bucket's.")
    return Unsettled(said) if code in (408, 409) or code >= 500 else RemoteError(said)


def _quote(text: str) -> str:
    brief = text.partition("\n\nDebug source")[0]
    without_queries = re.sub(r"\?\S+", "", brief)  # A query may hold a secret signature.
    return printable(" ".join(without_queries.split())[:300])
