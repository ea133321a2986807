"""GLM-5 to 5.3: DeepSeek-V3.2 at other sizes. From 5.2, most layers reuse an earlier choice."""

from typing import ClassVar

from finback.config.families.deepseek_v32 import DeepSeekV32
from finback.config.files import StartupError

HAS_INDEXER = {"full": True, "F": True, "shared": False, "S": False}


class GlmMoeDsa(DeepSeekV32):
    overflows_float16 = False
    defaults: ClassVar = DeepSeekV32.defaults | {
        "rms_norm_eps": 1e-5,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 2048,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
    }

    def _have_indexers(self, count: int) -> list[bool]:
        """The last is the MTP layer. It runs in a pass of its own, so it always has one."""
        return [*self._stated_indexers(count - 1), True]

    def _stated_indexers(self, count: int) -> list[bool]:
        """config.json has three ways to say. As in transformers, the first that is given holds."""
        settings = self.settings
        key = "indexer_types" if "indexer_types" in settings.values else "index_topk_pattern"
        if key in settings.values:
            kinds = settings.get(key, list[str] | str)[:count]
            if len(kinds) < count or not set(kinds) <= HAS_INDEXER.keys():
                raise StartupError(
                    f"config.json's {key} must say full or shared for each of {count} layers"
                )
            have = [HAS_INDEXER[kind] for kind in kinds]
        else:
            key = "index_skip_topk_offset"
            period = settings.size("index_topk_freq", 1)
            offset = settings.get(key, int, 2)
            have = [max(index + 1 - offset, 0) % period == 0 for index in range(count)]
        if not have[0]:
            raise StartupError(f"config.json's {key} leaves the first layer without an indexer")
        return have
