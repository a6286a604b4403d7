"""The kinds of remote, and the properties of each. Other code asks these, and never the kind."""

from typing import NamedTuple

from warmpipe.store.log import Pace


class Client(NamedTuple):
    """What the library that talks to a server needs."""

    extra: str = ""
    """The extra of warmpipe that installs its `modules`."""
    modules: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    """The variables that hold a secret. Those in the next two fields hold a URL, and a path."""
    endpoints: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    strips_secrets: bool = True
    """Whether it ignores the white space around a secret."""


class Kind(NamedTuple):
    opener: str
    """The module in `backends/`, and the name in it, that opens such a remote."""
    client: Client = Client()
    is_folder: bool = False
    """Whether it is a cache folder. On any other, requests are slow, so it keeps hints."""
    has_commits: bool = False
    """Whether each write is a commit. Those are scarce, so nodes report nothing to it."""
    has_leases: bool = True
    """Whether it can create a file only if that is absent."""
    has_quota: bool = False
    """Whether a fleet's requests share one quota."""

    @property
    def has_hints(self) -> bool:
        return not self.is_folder

    @property
    def notes_use(self) -> bool:
        return not self.has_commits

    @property
    def shortlist_seconds(self) -> float:
        """How long a node goes by a shortlist that it has read."""
        return 60 if self.has_quota else 10

    @property
    def listing_seconds(self) -> float:
        """The same for a listing. The Hub's quota of those is small, and lasts five minutes."""
        if self.is_folder:
            return 0
        return 600 if self.has_quota else 10

    def pace(self, first: float) -> Pace:
        """How often a node reports to it. Under a quota, a fleet's start must have it to itself."""
        if self.has_quota:
            return Pace(3600, 3600, may_lose=1, spread=0.9)
        # A server's round trip is too slow for every call. Of 1,000 calls, 49 wait for one.
        return Pace(first, 3600, may_lose=0 if self.is_folder else 0.1)


_HUB = Client(secrets=("HF_TOKEN",), endpoints=("HF_ENDPOINT",))
_S3 = Client(
    extra="s3",
    modules=("botocore",),
    secrets=("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    endpoints=("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    files=("AWS_CA_BUNDLE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    strips_secrets=False,
)
_GOOGLE = Client(
    extra="gcs",
    modules=("google.auth", "requests"),
    endpoints=("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE",),
    files=("GOOGLE_APPLICATION_CREDENTIALS",),
)
_AZURE = Client(
    extra="azure",
    modules=("azure.storage.blob", "azure.identity"),
    secrets=("AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_CONNECTION_STRING"),
    endpoints=("AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"),
    files=("AZURE_FEDERATED_TOKEN_FILE",),
)

FOLDER = Kind("folder:FolderRemote", is_folder=True)
HUB_REPO = Kind("hub:HubRemote", _HUB, has_commits=True, has_leases=False, has_quota=True)
HUB_BUCKET = Kind("hub_bucket:BucketRemote", _HUB, has_leases=False, has_quota=True)
CLOUDS = {
    "s3": Kind("s3:open_remote", _S3),
    "gs": Kind("gcs:open_remote", _GOOGLE),
    "az": Kind("azure:open_remote", _AZURE),
}
ALL = (FOLDER, HUB_REPO, HUB_BUCKET, *CLOUDS.values())
