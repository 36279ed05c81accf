"""Small transformers models with random weights, and how their results are compared."""

import torch
import transformers as hf
from torch.utils import _pytree as pytree

TEXT = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.2}


def bert():
    return hf.BertModel(hf.BertConfig(**TEXT, max_position_embeddings=64, initializer_range=0.2)).eval()


def llama():
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(**TEXT, **TOKENS, num_key_value_heads=2, tie_word_embeddings=True)
    ).eval()


def mistral():
    return hf.MistralForCausalLM(
        hf.MistralConfig(**TEXT, **TOKENS, num_key_value_heads=2, sliding_window=6)
    ).eval()


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=97, n_embd=32, n_layer=2, n_head=4, **TOKENS)).eval()


def bart():
    sides = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()}
    config = hf.BartConfig(vocab_size=97, d_model=32, init_std=0.2, forced_eos_token_id=None, **sizes)
    return hf.BartForConditionalGeneration(config).eval()


def batch(*lengths, left=False):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if left else mask).long()
    return {"input_ids": torch.randint(3, 97, mask.shape) * mask, "attention_mask": mask}


def assert_close(found, expected, tolerance=1e-5):
    found, expected = (
        [x for x in pytree.tree_leaves(y) if isinstance(x, torch.Tensor)] for y in (found, expected)
    )
    assert len(found) == len(expected) > 0
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        finite = b.isfinite() if b.is_floating_point() else torch.zeros_like(b, dtype=torch.bool)
        torch.testing.assert_close(a[~finite], b[~finite], rtol=0, atol=0, equal_nan=True)
        assert (a[finite].double() - b[finite].double()).norm() <= tolerance * b[finite].double().norm()


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)
