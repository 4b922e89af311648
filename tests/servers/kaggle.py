"""A fake of Kaggle's API, inferred from the source of its clients. Endpoints are methods."""

import base64
import hashlib
import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from tests.servers.cloud_storage import SECRET, USER_KEY, read_directory
from tests.servers.fault_proxy import KAGGLE_HOSTS, Response, create_json_response, flip_bit

TOKEN = f"kaggle-{SECRET}"
USER = "alice"
MAX_TOP_LEVEL_FILES = 50
NOTEBOOK_MODULES = Path(__file__).parent / "kaggle_notebook"


@dataclass
class Dataset:
    versions: list = field(default_factory=list)  # Each is name -> bytes.
    private: bool = False
    subtitle: str = ""


def create_error_response(status):
    return create_json_response({"code": status, "message": "Rejected"}, status)


class Kaggle:
    def __init__(self, cloud_storage, directory: Path):
        self.cloud_storage = cloud_storage
        self.proxy = cloud_storage.proxy
        self.directory = directory
        self.input_root = directory / "input"
        self.datasets = {}  # OWNER/SLUG or competitions/NAME -> Dataset.
        self.rules_accepted = True
        self.is_mirroring_enabled = True
        self.downloads_to_corrupt = 0
        self.download_count = 0
        self.kernels = []  # The requests that pushed them.
        self.mirror_buckets = []  # Bucket names.
        self._blobs = []
        self._kernel_output = {}
        self._statuses = []
        self.proxy.services |= dict.fromkeys(KAGGLE_HOSTS, self._handle_request)

    def get_environment(self):
        """Returns the variables of an authenticated user outside Kaggle."""
        return {
            "HOME": str(self.directory),
            "KAGGLE_CONFIG_DIR": str(self.directory),
            "KAGGLEHUB_CACHE": str(self.directory / "kagglehub"),
            "KAGGLE_API_TOKEN": TOKEN,
        }

    def get_notebook_environment(self):
        """Returns the variables of a Kaggle notebook."""
        return {
            "KAGGLE_KERNEL_RUN_TYPE": "Interactive",
            "KAGGLE_DATA_PROXY_URL": "https://www.kaggle.com",
            "KAGGLE_DATA_PROXY_TOKEN": f"proxy-{SECRET}",
            "KAGGLE_USER_SECRETS_TOKEN": f"jwt-{SECRET}",
            "KAGGLE_CACHE_MOUNT_FOLDER": str(self.input_root),
            "PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{NOTEBOOK_MODULES}",
        }

    def add_version(self, name, files, private=False):
        """Adds a dataset or a version, from a directory or from name -> bytes."""
        files = files if isinstance(files, dict) else read_directory(files)
        self.datasets.setdefault(name, Dataset(private=private)).versions.append(files)

    def mount(self, name, mount_name, version=0):
        for file, data in self.datasets[name].versions[version - 1].items():
            (self.input_root / mount_name / file).parent.mkdir(parents=True, exist_ok=True)
            (self.input_root / mount_name / file).write_bytes(data)

    def _handle_request(self, request):
        if request.path.startswith("/files/"):
            return self._handle_file_request(request)
        action = request.path.rpartition("/")[2]
        body = json.loads(request.body)
        if action == "IntrospectToken":
            return create_json_response({"active": body["token"] == TOKEN, "username": USER})
        token = request.headers.get("Authorization")
        if token not in (None, f"Bearer {TOKEN}"):
            return create_error_response(401)
        if "competitionName" in body and not self.rules_accepted:
            return create_error_response(403)
        if action in ("GetDataset", "GetDatasetStatus", "DownloadDataset", "DownloadDataFiles"):
            name = body.get("datasetSlug") or body["competitionName"]
            dataset = self.datasets.get(f"{body.get('ownerSlug', 'competitions')}/{name}")
            version = body.get("datasetVersionNumber", 0)
            if not dataset or version > len(dataset.versions):
                return create_error_response(404)
            if dataset.private and not token:
                return create_error_response(403)
            if action.startswith("Download"):
                return self._redirect_to_archive(dataset.versions[version - 1])
            return create_json_response(
                {
                    "currentVersionNumber": len(dataset.versions),
                    "isPrivate": dataset.private,
                    "subtitle": dataset.subtitle,
                }
            )
        return create_json_response(getattr(self, action)(body))

    def _create_signed_url(self, name, data):
        self._blobs.append([name, data])
        return f"https://www.kaggle.com/files/{len(self._blobs) - 1}?signature={SECRET}"

    def _redirect_to_archive(self, files):
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
            for name, data in files.items():
                writer.writestr(zipfile.ZipInfo(name), data)
        self.download_count += 1
        return Response(302, headers={"Location": self._create_signed_url("", archive.getvalue())})

    def _handle_file_request(self, request):
        blob = self._blobs[int(request.path.rpartition("/")[2])]
        if request.method == "PUT":
            blob[1] = request.body
            return Response()
        data = blob[1]
        headers = {
            "X-Goog-Hash": f"md5={base64.b64encode(hashlib.md5(data).digest()).decode()}",
            "Accept-Ranges": "bytes",
            "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT",
        }
        if self.downloads_to_corrupt:
            self.downloads_to_corrupt -= 1
            data = flip_bit(data, len(data) // 2)
        start = int(request.headers.get("Range", "bytes=0-")[6:-1])
        return Response(206 if start else 200, data[start:], headers)

    def StartBlobUpload(self, body):
        return {
            "createUrl": self._create_signed_url(body["name"], None),
            "token": f"{len(self._blobs) - 1}",
        }

    def CreateDataset(self, body):
        name = f"{body['ownerSlug']}/{body['slug']}"
        if len(body["files"]) > MAX_TOP_LEVEL_FILES:
            return {"status": "error", "error": "Too many top-level files"}
        self.datasets[name] = Dataset([], body.get("isPrivate", False), body.get("subtitle", ""))
        return self._add_uploaded(name, body)

    def CreateDatasetVersion(self, body):
        return self._add_uploaded(f"{body['ownerSlug']}/{body['datasetSlug']}", body["body"])

    def _add_uploaded(self, name, body):
        """Kaggle extracts an uploaded archive."""
        files = dict(self._blobs[int(file["token"])] for file in body["files"])
        for archive_name in [name for name in files if name.endswith(".zip")]:
            with zipfile.ZipFile(io.BytesIO(files.pop(archive_name))) as archive:
                files |= {member: archive.read(member) for member in archive.namelist()}
        self.add_version(name, files)
        return {"status": "ok"}

    def SaveKernel(self, body):
        """Executes the script, with stubs for the modules of Kaggle's image."""
        self.kernels.append(body)
        competitions = [f"competitions/{name}" for name in body.get("competitionDataSources", [])]
        (source,) = body.get("datasetDataSources", []) + competitions
        if source not in self.datasets:
            return {"invalidDatasetSources": [source]}
        with tempfile.TemporaryDirectory() as directory:
            script = subprocess.run(
                [sys.executable, "-c", body["text"]],
                cwd=directory,
                env=os.environ | self.get_notebook_environment() | {"ONLY_INPUT": source},
                capture_output=True,
            )
            self._kernel_output = read_directory(directory)
        self._statuses = ["RUNNING", "ERROR" if script.returncode else "COMPLETE"]
        return {"versionNumber": len(self.kernels)}

    def GetKernelSessionStatus(self, _):
        return {"status": self._statuses.pop(0) if self._statuses[1:] else self._statuses[0]}

    def ListKernelSessionOutput(self, _):
        files = self._kernel_output.items()
        return {
            "files": [
                {"fileName": name, "url": self._create_signed_url(name, data)}
                for name, data in files
            ]
        }

    def AttachDatasourceUsingJwtRequest(self, body):
        reference = body["datasetRef"]
        name = f"{reference['OwnerSlug']}/{reference['DatasetSlug']}"
        if name not in self.datasets:
            return {"wasSuccessful": False, "echo": f"jwt-{SECRET}"}
        version = int(reference.get("VersionNumber", 0))
        self.mount(name, f"attached/{version}/{name}", version)
        return {"wasSuccessful": True, "result": {"mountSlug": f"attached/{version}/{name}"}}

    def CopyDatasetVersionToKnownGcsBucketRequest(self, body):
        if not self.is_mirroring_enabled:
            return {"wasSuccessful": False}
        (dataset,) = (
            dataset for name, dataset in self.datasets.items() if body["MountSlug"].endswith(name)
        )
        self.mirror_buckets.append(bucket := f"kds-{len(self.mirror_buckets)}")
        for name, data in dataset.versions[-1].items():
            self.cloud_storage.put(f"gs://{bucket}/{name}", data)
        if dataset.private:
            self.cloud_storage.private_buckets.add(bucket)
        return {"wasSuccessful": True, "result": {"destinationBucket": f"gs://{bucket}"}}

    def GetUserSecretByLabelRequest(self, _):
        return {"wasSuccessful": True, "result": {"secret": USER_KEY}}
