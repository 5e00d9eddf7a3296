"""The short form of bench/soak.py."""

import pytest

from support.soak import SoakSettings, soak


@pytest.mark.slow
def test_a_short_soak_breaks_no_promise(tmp_path):
    small_cache = (f"--cache-bytes={16 << 20}",)  # so that few rows are enough to spill
    settings = SoakSettings(
        10, memory_bytes=768 << 20, wide_rows=30_000, pause_s=1.5, flags=small_cache
    )
    report = soak(tmp_path, settings)
    assert report.broken == []
    for work in ("steps", "huge steps", "releases", "resizes", "kills", "rows on disk"):
        assert report.done[work], report
