"""A secret in a URL is refused or removed, wherever in the URL it is."""

import pytest

import truestep as ts
from support.command import refusal
from truestep._support.credentials import masked_urls, without_url_secrets
from truestep.migrations.run_folders import migrate_config

WITH_SECRETS = {
    "https://HIDDEN@127.0.0.1:1/a": "https://127.0.0.1:1/a",
    "s3://key:HID/DEN@bucket/a": "s3://bucket/a",
    "sftp://me:HID@DEN@127.0.0.1/a": "sftp://127.0.0.1/a",
    "postgresql://127.0.0.1/db?user=me&password=HIDDEN": "postgresql://127.0.0.1/db",
    "https://127.0.0.1:1/a?HIDDEN": "https://127.0.0.1:1/a",
    "https://127.0.0.1:1/a#token=HIDDEN": "https://127.0.0.1:1/a",
    "zip://a::https://HIDDEN@127.0.0.1:1/a.zip": "zip://a::https://127.0.0.1:1/a.zip",
}


@pytest.mark.parametrize(("url", "clean"), WITH_SECRETS.items())
def test_a_secret_reaches_no_file_and_no_message(url, clean, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ts.InputError, match="holds a password") as caught:
        ts.Checkpoint(url)
    (tmp_path / "my.yaml").write_text(f"recipe: classify\npretrained: '{url}'\n")
    said = [
        refusal("train", "classify", f"mlflow.tracking_uri={url}"),
        refusal("train", "classify", "--data", url),
        refusal("train", "my.yaml"),
        refusal("train", "classify", "--out", url),
    ]
    assert all("password" in text for text in said)
    shown = " ".join([*said, str(caught.value), refusal("convert", url, "a.safetensors")])
    assert "HID" not in shown and "DEN" not in shown
    assert [path.name for path in tmp_path.iterdir()] == ["my.yaml"]
    stored = {"format_version": 1, "edition": 4, "mlflow": {"tracking_uri": url}}
    assert migrate_config(stored)["mlflow"] == {"tracking_uri": clean}


def test_names_before_an_at_sign_and_other_text_stay():
    for text in (
        "abfs://container@account.dfs.core.windows.net/run",
        "postgresql://me@127.0.0.1:5432/db",
        "hf://datasets/me/pets@main/train",
        "http://127.0.0.1:5000/me@home/#/experiments/1/runs/2",
        "Is it in s3://bucket/run?",
    ):
        assert masked_urls(text) == without_url_secrets(text) == text
    assert without_url_secrets("Open https://a.org/?q=1") == "Open https://a.org/?q=1"
