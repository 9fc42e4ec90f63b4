"""Generates text on the CPU with SmolLM2-135M-Instruct, its linear layers in an MX format.

Each step's logits are checked against transformers, given the same dequantised weights. Needs torch
and transformers 5, and downloads 270 MB from huggingface.co.
"""

import argparse
from time import perf_counter

import numpy as np
import torch
import transformers
import tvm
from huggingface_hub import hf_hub_download
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op, spec

import tvm_numerics as tn
from tvm_numerics.relax import QuantizeWeights, load_parameters

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-4  # of the largest logit; both sides sum in float32, in different orders


class Attention(nn.Module):
    def __init__(self, config):
        width, self.depth = config.hidden_size, config.head_dim
        shared = config.num_key_value_heads * self.depth
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(width, size, bias=False) for size in (width, shared, shared, width)
        )

    def forward(self, x, cos, sin, past_keys, past_values):
        def heads(y):
            return op.reshape(y, [1, x.shape[1], y.shape[2] // self.depth, self.depth])

        def rotated(y):
            low, high = op.split(y, 2, axis=-1)
            return y * cos + op.concat([op.negative(high), low], -1) * sin

        keys = op.concat([past_keys, rotated(heads(self.k_proj(x)))], 1)
        values = op.concat([past_values, heads(self.v_proj(x))], 1)
        operands = (y._expr for y in (rotated(heads(self.q_proj(x))), keys, values))
        mixed = tvm.relax.op.nn.attention(*operands, causal_mask="BottomRight")
        return self.o_proj(op.reshape(nn.core.wrap_nested(mixed, "mixed"), x.shape)), keys, values


class Mlp(nn.Module):
    def __init__(self, config):
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.down_proj(op.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config):
        self.self_attn, self.mlp = Attention(config), Mlp(config)
        self.input_layernorm, self.post_attention_layernorm = norm(config), norm(config)

    def forward(self, x, *rest):
        mixed, *cache = self.self_attn(self.input_layernorm(x), *rest)
        x = x + mixed
        return x + self.mlp(self.post_attention_layernorm(x)), *cache


class Llama(nn.Module):
    """Takes new tokens and the keys and values so far; gives the next logits and all of those."""

    def __init__(self, config):
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList([Layer(config) for _ in range(config.num_hidden_layers)])
        self.norm = norm(config)

    def forward(self, tokens, last, cos, sin, past):
        x, cache = self.embed_tokens(tokens), []
        for layer, *own in zip(self.layers, past[::2], past[1::2], strict=True):
            x, *present = layer(x, cos, sin, *own)
            cache += present
        x = self.norm(op.take(x, last, axis=1))
        return op.matmul(x, op.permute_dims(self.embed_tokens.weight)), *cache


def norm(config):
    return nn.RMSNorm(config.hidden_size, -1, config.rms_norm_eps, bias=False)


def export(config):
    angles = spec.Tensor([1, "length", 1, config.head_dim], "float32")
    cached = spec.Tensor([1, "past", config.num_key_value_heads, config.head_dim], "float32")
    inputs = {
        "tokens": spec.Tensor([1, "length"], "int32"),
        "last": spec.Tensor([1], "int32"),
        "cos": angles,
        "sin": angles,
        "past": (cached,) * 2 * config.num_hidden_layers,
    }
    return Llama(config).export_tvm({"forward": inputs})[0]


def generate(forward, parameters, config, prompt, count):
    """The most likely tokens after the prompt, and the logits from which each was picked."""
    empty = np.zeros((1, 0, config.num_key_value_heads, config.head_dim), "float32")
    past = [tvm.runtime.tensor(empty)] * 2 * config.num_hidden_layers
    exponents = np.tile(np.arange(0, config.head_dim, 2) / config.head_dim, 2)
    speeds = config.rope_parameters["rope_theta"] ** -exponents
    new, tokens, logits = prompt, [], []
    while len(tokens) < count and new != [config.eos_token_id]:
        angles = (past[0].shape[1] + np.arange(len(new)))[None, :, None, None] * speeds
        inputs = (
            np.int32([new]),
            np.int32([len(new) - 1]),
            *np.float32([np.cos(angles), np.sin(angles)]),
        )
        scores, *past = forward(*map(tvm.runtime.tensor, inputs), past, *parameters)
        logits.append(scores.numpy()[0, 0])
        tokens += (new := [int(logits[-1].argmax())])
    return tokens, np.stack(logits)


@torch.no_grad()
def reference_logits(format, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):  # a new Parameter, as the embedding shares one
            weight = tn.mx.quantize(module.weight.numpy(), format).dequantize()
            module.weight = torch.nn.Parameter(torch.from_numpy(weight))
    return model(torch.tensor([tokens])).logits[0].numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--format", default="mxfp4", help="such as mxfp4, nvfp4 or mxfp8_e4m3")
    parser.add_argument("--tokens", type=int, default=24, help="the most to generate")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    config = transformers.AutoConfig.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    mod = QuantizeWeights(options.format)(export(config))
    target = tn.native_target()
    executable = tvm.compile(mod, target, relax_pipeline="numerics", tir_pipeline="numerics")
    forward = tvm.relax.VirtualMachine(executable, tvm.cpu())["forward"]
    checkpoint = tn.mx.Checkpoint(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("model."): value for name, value in checkpoint.items()}
    parameters = load_parameters(mod["forward"], weights, tvm.cpu())

    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    start = perf_counter()
    tokens, logits = generate(forward, parameters, config, prompt, options.tokens)
    seconds = perf_counter() - start
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"{len(tokens)} tokens after a prompt of {len(prompt)} in {seconds:.1f} s")

    expected = reference_logits(options.format, prompt + tokens[:-1])[-len(tokens) :]
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    print(f"Largest difference from transformers: {error:.1e} of the largest logit")
    if not error < TOLERANCE:
        raise SystemExit("The logits are wrong")


if __name__ == "__main__":
    main()
