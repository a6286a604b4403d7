"""S3, through botocore, which reads its settings as the `aws` command does."""

import base64
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from types import SimpleNamespace
from typing import Any

import botocore.session
from botocore import UNSIGNED, exceptions, handlers, loaders, parsers
from botocore.config import Config

from warmpipe.errors import RemoteError
from warmpipe.remote.backends.cloud import (
    CHUNK_BYTES,
    BadReply,
    Bucket,
    CloudRemote,
    Page,
    Refusal,
    SharedLogin,
)
from warmpipe.remote.client_settings import variable
from warmpipe.remote.contract import Listed
from warmpipe.remote.reading import download
from warmpipe.remote.retries import WRITE_PATIENCE

# It keeps the service's description, which takes ten times as long to read as a client to make.
_LOADER = loaders.create_loader()
_login = SharedLogin("AWS_", "BOTO_")


class _S3(Bucket):
    credentials = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    timeouts = (exceptions.ReadTimeoutError, exceptions.ConnectTimeoutError)
    connection_errors = (
        exceptions.ConnectionError,
        exceptions.ConnectionClosedError,
        exceptions.ResponseStreamingError,
        exceptions.IncompleteReadError,
        parsers.ResponseParserError,
    )

    def _connect(self) -> None:
        session = botocore.session.Session()
        session.register_component("data_loader", _LOADER)
        # Asking before each upload costs a round trip, and an empty file then stalls on MinIO.
        session.unregister("before-call.s3", handlers.add_expect_header)
        # Times stay text, as the default parser would take most of a listing's time.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        region = variable("AWS_REGION")  # The command reads it, and botocore does not.
        if region:
            session.set_config_variable("region", region)
        is_public = variable("AWS_SKIP_SIGNATURE").lower() in ("1", "true")
        if not is_public:
            self._log_in(session)

        def client(silence: float) -> Any:
            config = Config(
                signature_version=UNSIGNED if is_public else None,
                connect_timeout=silence,
                read_timeout=silence,
                retries={"total_max_attempts": 1},
                max_pool_connections=32,
                # Not every store that speaks S3 has these checksums, and our files have digests.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            return session.create_client("s3", config=config)

        self._reader = client(self._access.timeout)
        self._writer = client(self._access.timeout * WRITE_PATIENCE)

    def _log_in(self, session: Any) -> None:
        # The profiles count as settings, so that keys which were rotated in a file are noticed.
        found = _login.get(session.get_credentials, repr(session.full_config))
        if found is None:
            raise RemoteError(
                f"there are no credentials for S3. Set {self.credentials}; for a public bucket, "
                "AWS_SKIP_SIGNATURE=true."
            )
        provider = SimpleNamespace(load_credentials=lambda: found)
        session.register_component("credential_provider", provider)

    def page(self, prefix: str, token: str | None) -> Page:
        more = {"ContinuationToken": token} if token else {}
        with _replies():
            reply = self._reader.list_objects_v2(Bucket=self._bucket, Prefix=prefix, **more)
            files = {
                row["Key"]: Listed(
                    row["Size"],
                    row["ETag"].strip('"'),
                    datetime.fromisoformat(row["LastModified"]).timestamp(),
                )
                for row in reply.get("Contents", ())
            }
            return files, reply["NextContinuationToken"] if reply["IsTruncated"] else None

    def get(self, name: str, limit: int) -> bytes:
        with _replies():
            reply = self._reader.get_object(Bucket=self._bucket, Key=name)
            with reply["Body"]:
                _require_tag(reply)
                return download.joined(reply["Body"].iter_chunks(CHUNK_BYTES), limit)

    def put(self, name: str, data: bytes, *, only_new: bool = False) -> None:
        # Object Lock requires a checksum, and this is the one that every store knows.
        digest = hashlib.md5(data, usedforsecurity=False).digest()
        options = {"ContentMD5": base64.b64encode(digest).decode()}
        if only_new:
            options["IfNoneMatch"] = "*"
        with _replies():
            reply = self._writer.put_object(Bucket=self._bucket, Key=name, Body=data, **options)
            _require_tag(reply)

    def delete(self, name: str) -> None:
        with _replies():
            self._writer.delete_object(Bucket=self._bucket, Key=name)


def _require_tag(reply: dict[str, Any]) -> None:
    if "ETag" not in reply:
        raise BadReply("the reply has no ETag")


@contextmanager
def _replies() -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        said, status = error.response["Error"], error.response["ResponseMetadata"]["HTTPStatusCode"]
        raise Refusal(status, said.get("Code") or "", said.get("Message") or "") from None
    except KeyError as error:
        raise BadReply(f"the reply has no {error}") from None


open_remote = partial(CloudRemote, _S3)
