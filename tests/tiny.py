"""Tiny seeded checkpoints, cut from the published configs, and transformers' answers on them."""

import copy
import json
import shutil
from functools import cache

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests import published_configs as published
from triptych.kinds import resolve_model
from triptych.models.family import Family
from triptych.runtime.devices.device import Device
from triptych.settings import ModelSettings

CPU = Device(torch.device("cpu"), torch.float32)
CONTEXT = 1024
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# With tools and reasoning, marked as Qwen3 marks them.
AGENT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    '{% for c in m.tool_calls %}<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>\n'
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CONTROL = ["<|im_start|>", "<|im_end|>", "<image>", "<fake_token_around_image>", "<global-img>"]
CONTROL += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": CONTEXT // 4}
SIZES = {"hidden_size": 96, "intermediate_size": 80, "num_attention_heads": 6, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
TEXT = ["llama", "qwen2", "qwen3", "qwen3_moe"]
VISION = ["idefics3", "smolvlm"]
# A checkpoint's place here is its seed.
NAMES = ["llama", "qwen2", "qwen3", *VISION, "qwen3_moe"]
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}


def tokenizer(template=TEMPLATE, tags=("<think>", "</think>", "<tool_call>", "</tool_call>")):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(
        ["user assistant system: what is this image? Describe it, and the other one.\n\n"], trainer
    )
    backend.add_special_tokens(CONTROL)
    backend.add_tokens(list(tags))
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)


def _text_config(name, tokens):
    sizes = SIZES | {"vocab_size": len(tokens), "eos_token_id": tokens.eos_token_id, "bos_token_id": None}
    if name == "llama":
        rope = {"rope_theta": 1e4, "rope_scaling": {"original_max_position_embeddings": 64}}
        return published.cut(published.LLAMA, sizes | rope | {"eos_token_id": [tokens.eos_token_id]})
    if name == "qwen3":
        return published.cut(published.QWEN3, sizes | {"head_dim": 32})
    if name == "qwen3_moe":
        return published.cut(published.QWEN3_MOE, sizes | EXPERTS | {"head_dim": 32})
    # This one is in the layout that transformers 5 saves a fine-tune in.
    config = hf.Qwen2Config(**sizes, tie_word_embeddings=True, rope_parameters=YARN, architectures=["Qwen2ForCausalLM"])
    return config.to_diff_dict()


def _vision_config(name, tokens):
    # On a CPU, vLLM has no narrower heads.
    text = SIZES | {"vocab_size": len(tokens), "head_dim": 32, "pad_token_id": None}
    vision = {"hidden_size": 32, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    top = {"vocab_size": len(tokens), "image_token_id": tokens.vocab["<image>"], "pad_token_id": None}
    if name == "idefics3":
        ends = {"eos_token_id": tokens.eos_token_id, "bos_token_id": None}
        text |= ends
        top |= ends
    full = published.IDEFICS3 if name == "idefics3" else published.SMOLVLM
    config = published.cut(full, top | {"scale_factor": 2, "text_config": text, "vision_config": vision})
    # SmolVLM's config leaves these to transformers' defaults.
    config["vision_config"] |= {"intermediate_size": 48, "num_hidden_layers": 2}
    return config


def write(name, folder):
    template = AGENT_TEMPLATE if name == "smolvlm" else TEMPLATE
    tokens = tokenizer(template)
    torch.manual_seed(NAMES.index(name))
    if name in TEXT:
        tokens.save_pretrained(folder)
        shard = "200KB" if name == "qwen3" else "1GB"
        write_model(hf.AutoModelForCausalLM, _text_config(name, tokens), tokens, folder, shard)
        return folder
    # The processor adds a token of its own to the tokenizer, which the model is not to have.
    config = _vision_config(name, tokens)
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 32})
    hf.Idefics3Processor(images, tokens, image_seq_len=4, chat_template=template).save_pretrained(folder)
    videos = hf.SmolVLMVideoProcessor(size=images.size, max_image_size=images.max_image_size, fps=1, num_frames=8)
    videos.save_pretrained(folder)
    write_model(hf.AutoModelForImageTextToText, config, tokens, folder)
    return folder


def write_model(auto_class, config, tokens, folder, max_shard_size="1GB"):
    """Seeded float32 weights for `config`, which stays as it is given and not as transformers would rewrite it."""
    path = folder / "config.json"
    path.write_text(json.dumps(config))
    model = auto_class.from_config(hf.AutoConfig.from_pretrained(folder), dtype=torch.float32)
    model.generation_config = hf.GenerationConfig(eos_token_id=tokens.eos_token_id, use_cache=True)
    seed(model)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    path.write_text(json.dumps(config))


def seed(model):
    """transformers' own initialisation has zero biases, unit norms and flat attention, which would hide mistakes."""
    for key, weight in model.named_parameters():
        if weight.dim() > 1:
            inputs = weight.shape[-1] if ".experts." in key else weight[0].numel()
            weight.data.normal_(0, 0.1 if key.endswith("bias") else 1.5 * inputs**-0.5)
        else:
            weight.data.normal_(0 if key.endswith("bias") else 1, 0.2)
    for key, buffer in model.named_buffers():
        if key.endswith("gate.e_score_correction_bias"):
            buffer.normal_(0, 0.1)


def write_adapter(source, folder, targets, seed=0, **options):
    """A seeded adapter in folder/adapter, and peft's merge of it in folder/merged. `targets` is a regex."""
    import peft

    model, processor = reference(source)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": targets, **options})
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    torch.manual_seed(seed)
    for key, weight in adapted.named_parameters():
        if "lora_" in key:
            weight.data.normal_(0, 0.5 * weight[0].numel() ** -0.5)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    adapted.merge_and_unload().save_pretrained(folder / "merged")
    processor.save_pretrained(folder / "merged")
    return folder


def write_plain_adapter(source, folder, layers):
    """As `write_adapter`, for a model that peft cannot load. Its rank is 4, and its alpha 8."""
    stored, factors = load_file(source / "model.safetensors"), {}
    torch.manual_seed(0)
    for layer in layers:
        weight = stored[f"{layer}.weight"]
        down, up = torch.randn(4, weight.shape[1]) / weight.shape[1] ** 0.5, torch.randn(len(weight), 4) / 4
        factors |= {f"base_model.model.{layer}.lora_A.weight": down, f"base_model.model.{layer}.lora_B.weight": up}
        weight += 2 * up @ down
    save_file(stored, shutil.copytree(source, folder / "merged") / "model.safetensors")
    (folder / "adapter").mkdir()
    save_file(factors, folder / "adapter" / "adapter_model.safetensors")
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def family(source, **settings):
    return Family(resolve_model("tiny", ModelSettings(source=str(source), **settings)).model)


def processor(source, **settings):
    return family(source, **settings).processor


@cache
def reference(source):
    """transformers' model in float32, and its processor or tokenizer."""
    config = hf.AutoConfig.from_pretrained(source)
    if not hasattr(config, "vision_config"):
        model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        return model, hf.AutoTokenizer.from_pretrained(source)
    model = hf.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    return model, hf.AutoProcessor.from_pretrained(source)


def as_messages(turns):
    """As a processor's chat template reads them."""
    return [
        {
            "role": role,
            "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts],
        }
        for role, parts in turns
    ]


def reference_inputs(source, turns, **options):
    """`turns` are (role, parts), and a part is text or a Pillow image."""
    processor = reference(source)[1]
    if not hasattr(processor, "image_processor"):
        messages = [{"role": role, "content": "\n".join(parts)} for role, parts in turns]
        return processor.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    images = [part for _, parts in turns for part in parts if not isinstance(part, str)]
    text = processor.apply_chat_template(as_messages(turns), add_generation_prompt=True)
    return processor(text=text, images=[images] if images else None, return_tensors="pt", **options)


def reference_tokens(source, inputs, count, **options):
    out = reference(source)[0].generate(**inputs, max_new_tokens=count, do_sample=False, use_cache=True, **options)
    return out[0, inputs["input_ids"].shape[1] :].tolist()


def reference_answer(source, turns, count, generate=None, **options):
    """The greedy text, with the numbers of prompt and output tokens."""
    inputs = reference_inputs(source, turns, **options)
    tokens = reference_tokens(source, inputs, count, **(generate or {}))
    return reference(source)[1].decode(tokens, skip_special_tokens=True), inputs["input_ids"].shape[1], len(tokens)
