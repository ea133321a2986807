"""Fields of OpenAI's, Anthropic's, SGLang's and vLLM's requests that would change the answer.

A request that does not declare one of these refuses it, unless its value asks for nothing. Fields
that are in no such list only label, route or speed up a request, and are ignored.
"""

from collections.abc import Collection
from typing import Any

from finback.server.errors import ApiError

REASONS = {
    "finback serves no adapters": ["lora_path", "lora_id"],
    "this model takes and gives only text": [
        "image_data", "video_data", "audio_data", "audio", "modalities", "input_embeds",
        "prompt_embeds", "positional_embed_overrides",
    ],
    "send the history itself, or previous_response_id": [
        "conversation", "session_params", "previous_input_messages", "thread", "resumption",
    ],
    "use tools and tool_choice": ["functions", "function_call"],
    "use json_schema, regex or ebnf": ["structural_tag"],
    "JSON has one space after each comma and colon": [
        "guided_whitespace_pattern", "whitespace_pattern",
    ],
    "set additionalProperties in the schema": ["disable_additional_properties"],
    "use logit_bias or allowed_token_ids": [
        "bad_words", "custom_logit_processor", "custom_params", "logits_processors",
    ],
    "ask for the top logprobs, or score a prompt that ends in the token": [
        "token_ids_logprob", "token_ids_logprob_rows", "logprob_token_ids",
    ],
    "finback has no beam search": ["use_beam_search", "beam_width", "length_penalty"],
    "use max_tokens": ["thinking_token_budget", "max_thinking_tokens", "repetition_detection"],
    "use return_token_ids": [
        "return_prompt_token_ids", "return_tokens_as_token_ids", "return_input_ids_in_sglext",
        "return_output_ids_in_sglext",
    ],
    "start the server with --chat-template": ["chat_template"],
    "shorten the prompt first": ["truncate_prompt_tokens", "context_management", "compaction"],
    "finback runs no tools itself": ["mcp_servers", "container"],
    "each server does both prefill and decode": [
        "bootstrap_host", "bootstrap_port", "bootstrap_room", "kv_transfer_params",
    ],
    "finback cannot do that": [
        "background", "bidir_prefix_len", "decision_layout", "documents",
        "enable_response_messages", "include_reasoning", "moderation",
        "multi_item_delimiter_indices", "require_reasoning", "return_entropy",
        "return_flat_raw_output_top_logprobs", "return_flat_raw_top_logprobs",
        "return_hidden_states", "return_indexer_topk", "return_meta_info", "return_prompt_text",
        "return_routed_experts", "return_sampling_mask", "return_token_offsets", "suffix", "task",
        "token_indices_to_pool", "vllm_xargs", "watermark", "watermarking",
    ],
    "another route takes it": [
        "add_generation_prompt", "add_special_tokens", "best_of", "continue_final_message", "echo",
        "input", "input_ids", "instructions", "logprobs", "messages", "output_config",
        "output_format", "previous_response_id", "prompt", "prompt_logprobs", "reasoning",
        "reasoning_effort", "response_format", "return_logprob", "return_token_ids",
        "sampling_params", "system", "text", "thinking", "tools", "top_logprobs", "verbosity",
    ],
}  # fmt: skip
REASON_OF = {field: reason for reason, fields in REASONS.items() for field in fields}
# The value that asks for nothing, where that is not an empty one.
NEUTRAL: dict[str, Any] = {
    "add_generation_prompt": True,
    "beam_width": 1,
    "best_of": 1,
    "include_reasoning": True,
    "length_penalty": 1,
    "modalities": ["text"],
}


def _asks_for_nothing(field: str, value: Any) -> bool:
    if field in NEUTRAL:
        return value == NEUTRAL[field]
    # A batch has a null for each prompt.
    return not value or (isinstance(value, list) and value.count(None) == len(value))


def refuse_unsupported(given: dict[str, Any], declared: Collection[str]) -> None:
    for field, value in given.items():
        if field in REASON_OF and field not in declared and not _asks_for_nothing(field, value):
            raise ApiError(f"{field} is not supported here: {REASON_OF[field]}", field)
