import os
import uuid

import fsspec
import pytest

from turnpack.corpus.storage.folders import retries


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test has a cache of its own, and waits for nothing between tries."""
    monkeypatch.setenv("TURNPACK_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TURNPACK_CACHE_LIMIT", raising=False)
    monkeypatch.setattr(retries, "_PAUSES", [0] * len(retries._PAUSES))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def s3():
    """An S3 server on loopback, and an environment in which clients know of no other and look for no credentials."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy"),
            **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
            **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        fsspec.filesystem("s3").mkdir("bucket")
        yield "s3://bucket"
        fsspec.get_filesystem_class("s3").clear_instance_cache()
    server.stop()


@pytest.fixture
def memory_url():
    return f"memory://{uuid.uuid4().hex}/corpus"


@pytest.fixture
def s3_url(s3):
    return f"{s3}/{uuid.uuid4().hex}"


@pytest.fixture(params=["memory_url", "s3_url"])
def url(request):
    return request.getfixturevalue(request.param)
