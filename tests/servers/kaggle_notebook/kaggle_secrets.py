from kaggle_web_client import post


class UserSecretsClient:
    def get_gcloud_credential(self):
        return post("GetUserSecretByLabelRequest", {"Label": "__gcloud_sdk_auth__"})["secret"]
