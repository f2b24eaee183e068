"""What a checkpoint's sentence-transformers files say: its modules, its prompts and its longest input."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from triptych.errors import LoadError, invalid
from triptych.runtime.checkpoints.config import ConfigDict, read_config_file
from triptych.runtime.checkpoints.source import Checkpoint, read_json

# The `model_type`s with an encoder for text and another for images.
DUAL_ENCODERS = ("clip", "siglip", "siglip2")
# Each mode, and its key in older configs. Several modes are joined in this order.
POOLING_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_HEAD_MODULES = ("Dense", "LayerNorm", "Normalize", "Dropout")
# Keys of sentence_bert_config.json that would change the output, and that we do not follow.
_UNFOLLOWED_KEYS = (
    "processing_kwargs", "query_length", "document_length", "query_expansion", "model_args", "model_kwargs",
    "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs",
)  # fmt: skip
# Clients and checkpoints have several names for the two sides of a search. Every model accepts these.
_SYNONYMS = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))


@dataclass(frozen=True)
class HeadModule:
    """A module that works on the pooled vector. `path` is its folder in the checkpoint."""

    name: str
    path: str
    config: dict[str, Any]

    @property
    def weight_file(self) -> str | None:
        return None if self.name == "Normalize" else f"{self.path}/model.safetensors"


@dataclass(frozen=True)
class Layout:
    """`pooling` is empty if the network pools by itself, as a dual encoder or a classifier does."""

    pooling: tuple[str, ...] = ()
    pools_prompt: bool = True
    head: tuple[HeadModule, ...] = ()
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    default_dimensions: int | None = None
    # The torch class that turns a reranker's logit into its score.
    activation: str | None = None

    @property
    def normalizes(self) -> bool:
        return bool(self.head) and self.head[-1].name == "Normalize"

    def prompt(self, input_type: str | None) -> str:
        """The text that goes before an input of this type."""
        if input_type is None:
            return self.default_prompt
        names = next((names for names in _SYNONYMS if input_type in names), ())
        if not names and input_type not in self.prompts:
            known = ", ".join(dict.fromkeys(("query", "document", *self.prompts)))
            raise invalid("input_type", f"this model's input types are {known}")
        return next((self.prompts[name] for name in (input_type, *names) if self.prompts.get(name)), "")


def is_dual_encoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in DUAL_ENCODERS


def is_classifier(checkpoint: Checkpoint) -> bool:
    return architecture(checkpoint).endswith("ForSequenceClassification")


def architecture(checkpoint: Checkpoint) -> str:
    return str((checkpoint.config.get("architectures") or [""])[0])


def saved_as(checkpoint: Checkpoint) -> str | None:
    """The class of sentence-transformers that wrote the checkpoint, if one did."""
    folder = checkpoint.folder()
    if not (folder / "modules.json").exists():
        return None
    return str(_optional_config(folder / "config_sentence_transformers.json").get("model_type", "SentenceTransformer"))


def read_layout(checkpoint: Checkpoint, reranks: bool) -> Layout:
    """Raises `LoadError` for anything that would make our output differ from sentence-transformers'."""
    folder = checkpoint.folder()
    transformer = _optional_config(folder / "sentence_bert_config.json")
    _check_transformer(transformer)
    model = _optional_config(folder / "config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    default_name = model.get("default_prompt_name")
    if default_name and default_name not in prompts:
        raise LoadError(f"its default_prompt_name, '{default_name}', is not among its prompts")

    modules = _modules_after_transformer(checkpoint, folder / "modules.json")
    pooling: dict[str, Any] = {}
    modes: tuple[str, ...] = ()
    if not (is_classifier(checkpoint) if reranks else is_dual_encoder(checkpoint)):
        if modules is None:
            modes = ("lasttoken",) if architecture(checkpoint).endswith("ForCausalLM") else ("mean",)
        elif modules and modules[0].name == "Pooling":
            pooling = modules.pop(0).config
            modes = _pooling_modes(pooling)
        else:
            raise LoadError("its modules.json has no Pooling module after the Transformer")
    head = tuple(module for module in modules or () if module.name != "Dropout")
    for module in head:
        if module.name == "Pooling" or module.config.get("module_input_name") == "token_embeddings":
            raise LoadError(f"its {module.name} module, in {module.path}, must follow pooling and work on its vector")
    return Layout(
        pooling=modes,
        pools_prompt=pooling.get("include_prompt", True),
        head=head,
        max_tokens=transformer.get("max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(default_name or "", ""),
        default_dimensions=model.get("truncate_dim"),
        activation=_score_activation(checkpoint.config, model) if reranks else None,
    )


def _optional_config(path: Path) -> ConfigDict:
    return read_config_file(path) if path.exists() else ConfigDict({})


def _check_transformer(config: ConfigDict) -> None:
    if keys := [key for key in _UNFOLLOWED_KEYS if config.get(key)]:
        raise LoadError(f"its sentence_bert_config.json sets {', '.join(keys)}, which Triptych does not follow")
    if "message" in (config.get("modality_config") or {}):
        raise LoadError("it writes its inputs with a chat template, which Triptych does not do for this kind of model")


def _modules_after_transformer(checkpoint: Checkpoint, path: Path) -> list[HeadModule] | None:
    """It returns None if there is no modules.json."""
    if not path.exists():
        return None
    try:
        entries = [(str(entry["type"]), str(entry["path"])) for entry in json.loads(path.read_bytes())]
        (first_type, first_path), *others = entries
    except (ValueError, TypeError, KeyError) as error:
        raise LoadError(f"{path} is not a list of modules, each with a type and a path: {error!r}") from error
    _module_name(first_type, ("Transformer", "CLIPModel"))
    if first_path:
        raise LoadError(f"its transformer is in {first_path}. Save it again with a recent sentence-transformers")
    modules = []
    for module_type, folder in others:
        name = _module_name(module_type, ("Pooling", *_HEAD_MODULES))
        has_config = name not in ("Normalize", "Dropout")
        modules.append(HeadModule(name, folder, _module_config(checkpoint, folder) if has_config else {}))
    return modules


def _module_name(module_type: str, supported: tuple[str, ...]) -> str:
    """The library has moved its classes between releases, so only their names count."""
    name = module_type.rpartition(".")[2]
    if not module_type.startswith("sentence_transformers.") or name not in supported:
        raise LoadError(
            f"its modules.json has the module {module_type}, which Triptych does not run there. It runs a "
            f"Transformer, then Pooling, and then any of {', '.join(_HEAD_MODULES)}"
        )
    return name


def _module_config(checkpoint: Checkpoint, folder: str) -> dict[str, Any]:
    try:
        return read_json(checkpoint.file(f"{folder}/config.json"))
    except FileNotFoundError as error:
        raise LoadError(str(error)) from error


def _pooling_modes(config: dict[str, Any]) -> tuple[str, ...]:
    given = config.get("pooling_mode") or [mode for mode, key in POOLING_MODES.items() if config.get(key)] or "mean"
    modes = (given,) if isinstance(given, str) else tuple(given)
    if unknown := [mode for mode in modes if mode not in POOLING_MODES]:
        raise LoadError(f"its pooling mode '{unknown[0]}' is not one of {', '.join(POOLING_MODES)}")
    return modes


def _score_activation(config: dict[str, Any], model: ConfigDict) -> str:
    """Each release of sentence-transformers has kept it in another place."""
    return (
        model.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
