"""DSpark in plain torch, from its published definition. It shares no code with finback."""

import json

import torch
from torch.nn.functional import silu, softplus

from tests.checkpoints import read_tensors

STAGES = ("mtp.0", "mtp.1", "mtp.2")


class Reference:
    """Reads an unquantised checkpoint. `faults` names mechanisms to get wrong."""

    def __init__(self, folder, faults=()):
        config = json.loads((folder / "config.json").read_text())
        self.is_v41 = "text_config" in config
        self.config = config.get("text_config", config)
        self.tensors = read_tensors(folder)
        self.faults = faults

    def project(self, x, name):
        return x @ self.tensors[f"{name}.weight"].T

    def norm(self, x, name=None):
        x = x * (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).rsqrt()
        return x * self.tensors[f"{name}.weight"] if name else x

    def rope(self, x, positions):
        """`x` is [tokens, heads, width]. Its last values turn in adjacent pairs."""
        width = self.config["qk_rope_head_dim"]
        theta = self.config[
            "compress_rope_theta" if "another rope" in self.faults else "rope_theta"
        ]
        angles = positions[:, None, None] * theta ** (-torch.arange(0, width, 2) / width)
        pairs = torch.view_as_complex(x[..., -width:].unflatten(-1, (-1, 2)).contiguous())
        turned = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles))
        return torch.cat([x[..., :-width], turned.flatten(-2)], -1)

    def rows(self, x, positions, name):
        normed = self.norm(self.project(x, f"{name}.wkv"), f"{name}.kv_norm")
        return self.rope(normed[:, None], positions)[:, 0]

    def attention(self, x, context, name):
        config = self.config
        start = len(context)
        positions = start + torch.arange(len(x)) - int("a block one place early" in self.faults)
        window = config["sliding_window"] - ("a narrower window" in self.faults)
        seen = self.rows(context, torch.arange(start), name)[-window:]
        rows = torch.cat([seen, self.rows(x, positions, name)])

        low_rank = self.norm(self.project(x, f"{name}.wq_a"), f"{name}.q_norm")
        q = self.project(low_rank, f"{name}.wq_b").unflatten(1, (-1, config["head_dim"]))
        q = self.rope(q if self.is_v41 else self.norm(q), positions)
        scores = q @ rows.T / config["head_dim"] ** 0.5
        if "a causal block" in self.faults:
            later = torch.ones(len(x), len(rows), dtype=torch.bool).triu(len(seen) + 1)
            scores = scores.masked_fill(later[:, None], -torch.inf)
        sinks = self.tensors[f"{name}.attn_sink"][:, None].expand(len(x), -1, 1)
        out = self.rope(torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ rows, -positions)

        groups = config["o_groups"]
        wo_a = self.tensors[f"{name}.wo_a.weight"].unflatten(0, (groups, -1))
        grouped = torch.einsum("tgd,grd->tgr", out.reshape(len(x), groups, -1), wo_a)
        return self.project(grouped.flatten(1), f"{name}.wo_b")

    def expert(self, x, name):
        limit = self.config["swiglu_limit"]
        gate = self.project(x, f"{name}.w1").clamp(max=limit)
        up = self.project(x, f"{name}.w3").clamp(-limit, limit)
        return self.project(silu(gate) * up, f"{name}.w2")

    def experts(self, x, name):
        top_k = self.config["num_experts_per_tok"]
        top_k = self.config.get("dspark_num_experts_per_tok", top_k)
        scores = softplus(self.project(x, f"{name}.gate")).sqrt()
        chosen = (scores + self.tensors[f"{name}.gate.bias"]).topk(top_k).indices
        weights = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        weights *= self.config["routed_scaling_factor"] / weights.sum(1, keepdim=True)
        out = self.expert(x, f"{name}.shared_experts")
        for index, weight in enumerate(weights.T):
            out += weight[:, None] * self.expert(x, f"{name}.experts.{index}")
        return out

    def mixing(self, streams, name):
        """pre, post and B. The last norm's weights give only the first."""
        eps = self.config["hc_eps"]
        fn, scale, base = (self.tensors[f"{name}_{part}"] for part in ("fn", "scale", "base"))
        m = self.norm(streams.flatten(1)) @ fn.T
        pre = (scale[0] * m[:, :4] + base[:4]).sigmoid() + eps
        if len(base) == 4:
            return pre, None, None
        post = 2 * (scale[1] * m[:, 4:8] + base[4:8]).sigmoid()
        b = (scale[2] * m[:, 8:] + base[8:]).view(-1, 4, 4).softmax(2) + eps
        for axis in [1] + [2, 1] * (self.config["hc_sinkhorn_iters"] - 1):
            b = b / (b.sum(axis, keepdim=True) + eps)
        return pre, post, b

    def context(self, layer_inputs):
        takes_outputs = self.is_v41 == ("the other side of the layers" in self.faults)
        tapped = [layer_inputs[i + takes_outputs] for i in self.config["dspark_target_layer_ids"]]
        means = [each[:, 0] if "one stream" in self.faults else each.mean(1) for each in tapped]
        projected = self.project(torch.cat(means, 1), "mtp.0.main_proj")
        return self.norm(projected, None if "no main_norm" in self.faults else "mtp.0.main_norm")

    def block_logits(self, context, token, block):
        noise = token if "no noise token" in self.faults else self.config["dspark_noise_token_id"]
        embedded = self.tensors["embed.weight"][[token] + [noise] * (block - 1)]
        streams = embedded[:, None].repeat(1, 4, 1)
        last_pre = torch.eye(4)[[0] * block]
        for stage in STAGES:
            for kind in ("attn", "ffn"):
                pre, post, b = self.mixing(streams, f"{stage}.hc_{kind}")
                x = torch.einsum("ti,tid->td", last_pre if self.is_v41 else pre, streams)
                x = self.norm(x, f"{stage}.{kind}_norm")
                name = f"{stage}.{kind}"
                y = self.attention(x, context, name) if kind == "attn" else self.experts(x, name)
                streams = post[..., None] * y[:, None] + torch.einsum("tij,tid->tjd", b, streams)
                last_pre = pre
        pre = last_pre if self.is_v41 else self.mixing(streams, "mtp.2.hc_head")[0]
        final_norm = "norm" if "the model's final norm" in self.faults else "mtp.2.norm"
        return self.project(self.norm(torch.einsum("ti,tid->td", pre, streams), final_norm), "head")

    def draft_logits(self, layer_inputs, token, num_drafts):
        """[drafts, vocabulary], for the tokens after `token`.

        `layer_inputs` has the model's streams before each layer and after the last, as
        [tokens, 4, hidden_size], for all tokens before `token`.
        """
        block = max(self.config["dspark_block_size"], num_drafts)
        if "a block of only the drafts" in self.faults:
            block = num_drafts
        logits = self.block_logits(self.context(layer_inputs), token, block)[:num_drafts]
        embedding, head = ("embed", "head") if self.is_v41 else ("markov_w1", "markov_w2")
        for row in logits:
            if "no Markov head" not in self.faults:
                previous = self.tensors[f"mtp.2.markov_head.{embedding}.weight"][token]
                row += self.project(previous, f"mtp.2.markov_head.{head}")
            if "no chain of guesses" not in self.faults:
                token = int(row.argmax())
        return logits
