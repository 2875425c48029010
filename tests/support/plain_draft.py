"""The MTP layer's formula, written out plainly over a whole sequence: no cache, no absorption, none of our layers."""

import torch
from torch.nn import functional


def _rope(x, rotary, adjacent):
    """Rope on all of x [positions, heads, width], with the frequencies of the oracle's other layers."""
    angles = torch.arange(len(x))[:, None, None] * rotary.inv_freq
    x = x * rotary.attention_scaling
    a, b = (x[..., ::2], x[..., 1::2]) if adjacent else x.chunk(2, 2)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], 2)


class PlainDraft:
    def __init__(self, checkpoint):
        self._model, self._config = checkpoint, checkpoint.config
        self._root = checkpoint.tensors.root
        self._prefix = f"{self._root}.layers.{self._config['num_hidden_layers']}"
        oracle = checkpoint.oracle.get_decoder()
        self._rotary, self._scale = getattr(oracle, "rotary_emb", None), oracle.layers[-1].self_attn.scaling

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """[1 + drafts, vocabulary]: the guess at the token after `tokens`, and then after each of `drafts` in turn."""
        hidden = self._model.oracle.base_model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        next_tokens, first = tokens[1:], len(tokens) - 2
        for draft in [*drafts, None]:
            output = self._forward(next_tokens, hidden, first)
            next_tokens, hidden = [*next_tokens, draft], torch.cat([hidden, output[-1:]])
        return output[first:] @ self._model.plain["lm_head.weight"].T

    def _get(self, name):
        return self._model.plain.get(f"{self._prefix}.{name}")

    def _linear(self, name, x):
        return functional.linear(x, self._get(f"{name}.weight"), self._get(f"{name}.bias"))

    def _norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self._get(f"{name}.weight"), self._config["rms_norm_eps"])

    def _forward(self, next_tokens, hidden, first):
        embedded = self._model.plain[f"{self._root}.embed_tokens.weight"][next_tokens]
        x = self._linear("eh_proj", torch.cat([self._norm("enorm", embedded), self._norm("hnorm", hidden)], 1))
        attend = self._gqa if self._config["model_type"] == "glm4_moe" else self._mla
        q, k, v, visible = attend(self._norm("input_layernorm", x))
        if self._config.get("index_share_for_mtp_iteration"):
            visible[first:] = visible[first].clone()
        scores = torch.einsum("rhw,khw->hrk", q, k) * self._scale
        attended = torch.einsum("hrk,khw->rhw", scores.masked_fill(~visible, -torch.inf).softmax(2), v)
        x = x + self._linear("self_attn.o_proj", attended.flatten(1))
        return self._norm("shared_head.norm", x + self._experts(self._norm("post_attention_layernorm", x)))

    def _gqa(self, x):
        width = self._config["head_dim"]
        q, k, v = (self._linear(f"self_attn.{name}_proj", x).unflatten(1, (-1, width)) for name in "qkv")
        q, k = self._norm("self_attn.q_norm", q), self._norm("self_attn.k_norm", k)
        q, k = (torch.cat([_rope(y[..., : width // 2], self._rotary, False), y[..., width // 2 :]], 2) for y in (q, k))
        k, v = (y.repeat_interleave(q.shape[1] // y.shape[1], 1) for y in (k, v))
        return q, k, v, torch.ones(len(x), len(x), dtype=torch.bool).tril()

    def _mla(self, x):
        heads, rank, nope = map(self._config.get, ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim"))
        query_latent = self._norm("self_attn.q_a_layernorm", self._linear("self_attn.q_a_proj", x))
        q = self._linear("self_attn.q_b_proj", query_latent).unflatten(1, (heads, -1))
        down = self._linear("self_attn.kv_a_proj_with_mqa", x)
        latent = self._norm("self_attn.kv_a_layernorm", down[:, :rank])
        expanded = self._linear("self_attn.kv_b_proj", latent).unflatten(1, (heads, -1))
        k, v = expanded[..., :nope], expanded[..., nope:]
        if self._config["qk_rope_head_dim"]:
            q = torch.cat([q[..., :nope], _rope(q[..., nope:], self._rotary, True)], 2)
            k = torch.cat([k, _rope(down[:, None, rank:], self._rotary, True).expand(-1, heads, -1)], 2)
        causal = torch.ones(len(x), len(x), dtype=torch.bool).tril()
        return q, k, v, self._select(x, query_latent) if "index_topk" in self._config else causal

    def _select(self, x, query_latent):
        config, name = self._config, "self_attn.indexer"
        width, rope, pool = config["index_head_dim"], config["qk_rope_head_dim"], config.get("index_kpool", 1)
        q = self._linear(f"{name}.wq_b", query_latent).unflatten(1, (-1, width))
        norm = self._get(f"{name}.k_norm.weight"), self._get(f"{name}.k_norm.bias")
        k = functional.layer_norm(self._linear(f"{name}.wk", x), (width,), *norm, 1e-6)[:, None]
        if rope:
            q, k = (torch.cat([_rope(y[..., :rope], self._rotary, True), y[..., rope:]], 2) for y in (q, k))
        whole = len(x) // pool * pool
        k = k[:whole].view(-1, pool, width)
        if pool > 1:
            gates = (x[:whole] @ self._get(f"{name}.index_kpool_compress_gate").T).view(-1, pool, width)
            k = k * (gates + self._get(f"{name}.index_kpool_compress_ape")).softmax(1)
        scores = torch.einsum("rhk,rh->rk", (q @ k.sum(1).T).relu(), self._linear(f"{name}.weights_proj", x))
        visible = torch.zeros(len(x), len(x), dtype=torch.bool)
        for position, row in enumerate(scores):
            pools = (position + 1) // pool
            visible[position, pools * pool : position + 1] = True
            for best in row[:pools].argsort(descending=True)[: config["index_topk"] // pool]:
                visible[position, best * pool : (best + 1) * pool] = True
        return visible

    def _experts(self, x):
        config, total = self._config, self._mlp("mlp.shared_experts", x)
        scores = self._linear("mlp.gate", x).sigmoid()
        chosen = (scores + self._get("mlp.gate.e_score_correction_bias")).topk(config["num_experts_per_tok"]).indices
        weights = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        weights *= config["routed_scaling_factor"] / weights.sum(1, keepdim=True)
        return total + sum(weight[:, None] * self._mlp(f"mlp.experts.{n}", x) for n, weight in enumerate(weights.T))

    def _mlp(self, name, x):
        limit = self._config.get("swiglu_limit", torch.inf)
        gate, up = self._linear(f"{name}.gate_proj", x), self._linear(f"{name}.up_proj", x)
        return self._linear(f"{name}.down_proj", functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))
