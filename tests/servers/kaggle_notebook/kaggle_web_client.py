"""This directory has stubs of the modules that exist only in Kaggle's notebook image."""

import requests


def post(action, body):
    response = requests.post(f"https://www.kaggle.com/requests/{action}", json=body).json()
    return response["result"]
