import pytest


@pytest.fixture(params=["Trainer", "SFTTrainer"])
def base(request):
    return request.param
