import os

from kaggle_web_client import post


class KaggleDatasets:
    def get_gcs_path(self, dataset_dir=None):
        if "ISTPUVM" in os.environ:
            return f"/kaggle/input/{dataset_dir}"
        body = {"MountSlug": dataset_dir or os.environ["ONLY_INPUT"]}
        return post("CopyDatasetVersionToKnownGcsBucketRequest", body)["destinationBucket"]
