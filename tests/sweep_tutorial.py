"""The tutorial with SmolLM2's real weights. It takes some three minutes and 5 GB."""

import re

import pytest

from tests.support import pages

LOSS = re.compile(r"\d\.\d+")


def test_every_output_of_the_tutorial_is_real(tmp_path):
    for shown, printed, _ in pages.follow("tutorial.md", tmp_path):
        assert LOSS.sub("", printed) == LOSS.sub("", shown)
        losses = [[float(loss) for loss in LOSS.findall(text)] for text in (printed, shown)]
        assert losses[0] == pytest.approx(losses[1], abs=0.02)
