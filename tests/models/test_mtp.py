"""Each family's MTP layer drafts as a plain reference does."""

import pytest

from tests.mtp import check_draft_logits, write_with_mtp


@pytest.mark.parametrize(
    "name", ["four-layer-v3", "four-layer-glm", "four-layer-glm-flash", "four-layer-glm-5.2"]
)
def test_draft_logits(checkpoint, tmp_path, name):
    source = checkpoint(name)
    check_draft_logits(source, write_with_mtp(source, tmp_path))
