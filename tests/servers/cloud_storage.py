"""gcp-storage-emulator, plus authentication, preconditions, paging and resumable uploads."""

import io
import json
import logging
import os
import re
import threading
from pathlib import Path
from types import SimpleNamespace

from gcp_storage_emulator.handlers import buckets, objects
from gcp_storage_emulator.server import Router
from gcp_storage_emulator.storage import Storage

from tests.servers.fault_proxy import GOOGLE_HOSTS, Response, create_json_response, flip_bit

# Every fake secret contains this string, so one search detects a leak of any of them.
SECRET = "5ecre7"
ACCESS_TOKEN = f"access-{SECRET}"
USER_KEY = json.dumps(
    {
        "type": "authorized_user",
        "client_id": "someone",
        "client_secret": f"client-{SECRET}",
        "refresh_token": f"refresh-{SECRET}",
    }
)
_JSON_PATH = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(?:/o(?:/(.+))?)?", re.S)

logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)


class _InMemoryStorage(Storage):
    def _write_config_to_file(self):
        """The emulator rewrites its whole index after each object."""


def create_error_response(status, message):
    return create_json_response({"error": {"code": status, "message": message}}, status)


class CloudStorage:
    """Starts with one empty bucket, gs://bucket, which anyone may read and write."""

    def __init__(self, proxy, directory: Path):
        self.proxy = proxy
        self.directory = directory
        self.page_size = 1000
        self.private_buckets = set()  # Buckets that require authentication.
        self.forbidden_buckets = set()  # Buckets that also deny the authenticated user.
        self.uploads_to_corrupt = self.downloads_to_corrupt = 0
        self.upload_sessions_to_lose = 0
        self.is_vm_authenticated = False
        self._objects = _InMemoryStorage(use_memory_fs=True)
        self._uploads = {}
        self._lock = threading.RLock()
        self.create_bucket("bucket")
        proxy.services |= dict.fromkeys((*GOOGLE_HOSTS, proxy.address), self._handle_request)

    def get_environment(self):
        """Returns the variables that direct every client here, without credentials."""
        return self.proxy.get_environment() | {
            "STORAGE_EMULATOR_HOST": f"http://{self.proxy.address}",
            "CLOUDSDK_CONFIG": str(self.directory),
            "NO_GCE_CHECK": "true",
            "EPATH_USE_TF": "0",
        }

    def authenticate(self):
        # Not at gcloud's default path: google-auth would then run gcloud, which uses the network.
        (self.directory / "key.json").write_text(USER_KEY)
        os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(self.directory / "key.json")

    def create_bucket(self, name):
        buckets.create_bucket(name, self._objects)

    def delete_bucket(self, name):
        with self._lock:
            del self._objects.buckets[name]
            self._objects.objects.pop(name, None)

    def put(self, path, data, checksum=None):
        bucket, _, name = path.removeprefix("gs://").partition("/")
        resource = objects._make_object_resource(
            f"http://{self.proxy.address}", bucket, name, "application/octet-stream", str(len(data))
        )
        resource["crc32c"] = checksum or objects._crc32c(data)
        with self._lock:
            self.create_bucket(bucket)
            self._objects.create_file(bucket, name, data, resource)

    def put_directory(self, path, directory):
        for name, data in read_directory(directory).items():
            self.put(f"{path}/{name}", data)

    def read_directory(self, path):
        """Returns the content of each object below `path` by relative name, without a client."""
        bucket, _, prefix = f"{path}/".removeprefix("gs://").partition("/")
        with self._lock:
            names = [item["name"] for item in self._objects.get_file_list(bucket, prefix)[0]]
            return {name[len(prefix) :]: self._objects.get_file(bucket, name) for name in names}

    def _handle_request(self, request):
        if request.path.endswith("/token") or request.path.startswith("/computeMetadata/"):
            return self._handle_token_request(request)
        if request.path == "/":
            return Response(headers={"Metadata-Flavor": "Google"})
        match = _JSON_PATH.fullmatch(request.path) or re.fullmatch("/([^/]+)/(.+)", request.path)
        bucket, name = match.groups()
        is_authenticated = request.headers.get("Authorization") == f"Bearer {ACCESS_TOKEN}"
        if bucket in self.private_buckets | self.forbidden_buckets and not is_authenticated:
            return create_error_response(401, "Anonymous caller does not have access")
        if bucket in self.forbidden_buckets:
            return create_error_response(403, "The caller does not have access")
        with self._lock:
            if bucket not in self._objects.buckets:
                return create_error_response(404, "The specified bucket does not exist.")
            if request.path.startswith("/upload/"):
                return self._handle_upload_request(request, bucket)
            if request.path.endswith("/o") and not name:
                return self._handle_list_request(request)
            return self._handle_object_request(request, bucket, name)

    def _handle_token_request(self, request):
        """Google's token service, and the metadata server of a Cloud VM or of Colab."""
        if request.method == "POST" and f"refresh-{SECRET}".encode() not in request.body:
            return create_json_response({"error": "invalid_grant"}, 400)
        if request.method == "GET" and not (
            self.is_vm_authenticated and "accounts" in request.path
        ):
            return Response(404)
        token = {"access_token": ACCESS_TOKEN, "token_type": "Bearer", "expires_in": 3600}
        return create_json_response(token | {"email": "someone@example.com", "scopes": []})

    def _get_generation(self, bucket, name):
        return self._objects.objects.get(bucket, {}).get(name, {}).get("generation", "0")

    def _fails_precondition(self, request, bucket, name):
        generation = self._get_generation(bucket, name)
        return request.query.get("ifGenerationMatch", generation) != generation

    def _handle_object_request(self, request, bucket, name):
        generation = self._get_generation(bucket, name)
        if name and (
            generation == "0" or request.query.get("generation", generation) != generation
        ):
            return create_error_response(404, "No such object")
        if self._fails_precondition(request, bucket, name):
            return create_error_response(412, "Precondition failed")
        response = self._call_emulator(request)
        if request.query.get("alt") == "media" or "/storage/v1/" not in request.path:
            response.headers["X-Goog-Generation"] = generation
            if not response.body and "Range" in request.headers:
                return Response(416)
            if self.downloads_to_corrupt:
                self.downloads_to_corrupt -= 1
                response.body = flip_bit(response.body, len(response.body) // 4)
        return response

    def _handle_list_request(self, request):
        listing = json.loads(self._call_emulator(request).body)
        items = [i for i in listing["items"] if i["name"] > request.query.get("pageToken", "")]
        size = min(self.page_size, int(request.query.get("maxResults", self.page_size)))
        listing["items"] = items[:size]
        if len(items) > size:
            listing["nextPageToken"] = items[size - 1]["name"]
        return create_json_response(listing)

    def _handle_upload_request(self, request, bucket):
        if request.query["uploadType"] == "multipart":
            boundary = b"\r\n--" + request.headers.get_boundary().encode()
            _, metadata, remainder = request.body.split(b"\r\n\r\n", 2)
            data = remainder.rpartition(boundary)[0]
            metadata = json.loads(metadata.partition(boundary)[0])
            return self._store_object(
                request, bucket, metadata["name"], data, metadata.get("crc32c")
            )
        if "upload_id" not in request.query:
            upload_id = f"upload-{SECRET}-{len(self._uploads)}"
            name = json.loads(request.body)["name"]
            self._uploads[upload_id] = SimpleNamespace(name=name, data=bytearray(), response=None)
            location = f"http://{self.proxy.address}{request.target}&upload_id={upload_id}"
            return Response(headers={"Location": location})
        upload = self._uploads[request.query["upload_id"]]
        if not upload.response and self.upload_sessions_to_lose:
            # The service sometimes discards a session. Only a new one can then succeed.
            self.upload_sessions_to_lose -= 1
            upload.response = create_error_response(410, "Backend Error")
        if not upload.response:
            start, total = re.match(
                r"bytes (\d*).*/(.+)", request.headers["Content-Range"]
            ).groups()
            # The service ignores retransmitted bytes.
            upload.data += request.body[len(upload.data) - int(start or 0) :]
            if total != str(len(upload.data)):
                return Response(308, headers={"Range": f"bytes=0-{len(upload.data) - 1}"})
            checksum = request.headers.get("X-Goog-Hash", "").removeprefix("crc32c=")
            upload.response = self._store_object(
                request, bucket, upload.name, bytes(upload.data), checksum
            )
            upload.data = None
        return upload.response

    def _store_object(self, request, bucket, name, data, checksum):
        if self.uploads_to_corrupt:
            self.uploads_to_corrupt -= 1
            data = flip_bit(data, len(data) // 2)
        if checksum and checksum != (actual := objects._crc32c(data)):
            return create_error_response(
                400, objects.CRC32C_CHECKSUM_ERROR.format(checksum, actual)
            )
        if self._fails_precondition(request, bucket, name):
            return create_error_response(412, "Precondition failed")
        self.put(f"gs://{bucket}/{name}", data, checksum)
        return create_json_response(self._objects.get_file_obj(bucket, name))

    def _call_emulator(self, request):
        """Calls the emulator's router in this thread; the emulator's server is sequential."""
        response, body = Response(), io.BytesIO()
        handler = SimpleNamespace(
            path=request.target,
            headers=request.headers,
            server=self.proxy,
            storage=self._objects,
            rfile=io.BytesIO(request.body),
            wfile=body,
            send_response=lambda status, _: setattr(response, "status", status),
            send_header=response.headers.__setitem__,
            end_headers=lambda: None,
        )
        Router(handler).handle(request.method)
        response.body = body.getvalue()
        return response


def read_directory(directory):
    """Like `CloudStorage.read_directory`, for a local directory. Omits the lock file."""
    files = (path for path in sorted(Path(directory).rglob("*")) if path.is_file())
    contents = {str(path.relative_to(directory)): path.read_bytes() for path in files}
    contents.pop(".shardline/lock", None)
    return contents
