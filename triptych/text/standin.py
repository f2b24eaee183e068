"""A tokenizer for a model with random weights, which has only a config."""

from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def standin_tokenizer(vocab_size: int, extra_tokens: Sequence[str] = ()) -> PreTrainedTokenizerFast:
    """A byte of input is one token, so prompt lengths are exact. Each other id reads as a word of its own."""
    control = ["<|im_start|>", "<|im_end|>", *extra_tokens]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + control
    tokens += [f"Ġt{number}" for number in range(len(tokens), vocab_size)]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(control)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML)
