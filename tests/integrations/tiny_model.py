"""A language model that is small enough to be taught a tool call in a few seconds.

Whatever it is asked, it calls `bash` once, to write alpha or beta to the file `answer`.
"""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl.chat_template_utils import qwen2_5_chat_template

END = "<|im_end|>"
TURN = "<|im_start|>assistant\n"
AFTER_TOOL = f"</tool_response>{END}\n{TURN}"
CALLS = [
    f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': command}})}\n</tool_call>"
    for command in ("echo alpha >answer", "echo beta >answer")
]


def save(folder):
    torch.manual_seed(0)
    tokenizer = _tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes, **ends)
    model = LlamaForCausalLM(config)
    _teach(model, tokenizer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _tokenizer():
    """Bytes, and one token for each phrase, so that the last token tells what comes next."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, pad_token="<pad>")
    tokenizer.add_tokens([TURN, AFTER_TOOL, *CALLS])
    tokenizer.chat_template = qwen2_5_chat_template
    return tokenizer


def _teach(model, tokenizer):
    pairs = [(AFTER_TOOL, END), *((TURN, x) for x in CALLS), *((x, END) for x in CALLS)]
    before, after = torch.tensor([tokenizer.convert_tokens_to_ids(list(x)) for x in pairs]).T
    # With its attention silenced, it is indifferent to the rest of the prompt.
    torch.nn.init.zeros_(model.model.layers[0].self_attn.o_proj.weight).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(300):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(before[:, None]).logits[:, 0], after).backward()
        optimizer.step()
