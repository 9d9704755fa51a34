from tests.adapters.hf.two_ranks import CHECKS
from tests.adapters.hf.with_packing import two_ranks as trainers
from tests.support.torchrun import on_loopback


def test_ddp_fsdp_and_the_trainers_are_exact_on_two_ranks(tmp_path):
    printed = on_loopback("-m", "tests.adapters.hf.two_ranks", str(tmp_path))
    assert [printed.count(f"passed: {check.__name__}\n") for check in CHECKS] == [2] * len(CHECKS)
    trainers.assert_runs_equal_their_references(tmp_path)
