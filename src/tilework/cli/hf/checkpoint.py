"""A model's folder, and the files derived from it, which are slow to make and so are kept between runs."""

import hashlib
import importlib.metadata
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilework.errors import InvalidArguments
from tilework.runtime import disk_cache

TORCH_TYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}

_REVISION = 1  # of what is derived
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference
_GENERATORS = ("ForCausalLM", "LMHeadModel")
_TRAINERS = ("ForMaskedLM", "ForPreTraining")  # heads that nobody deploys


def cache_folder() -> Path:
    return disk_cache.directory() / "models"


class Checkpoint:
    def __init__(self, name: str) -> None:
        """`name` is a folder, or a model on the Hugging Face Hub."""
        self.folder = Path(name).expanduser().resolve() if _is_local(name) else _download(name)
        try:
            self.config: dict[str, Any] = dict(json.loads((self.folder / "config.json").read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InvalidArguments(f"cannot read config.json: {error}") from None
        self._architecture = str((self.config.get("architectures") or ["AutoModel"])[0])

        files = sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in self._files())
        makers = _REVISION, *map(importlib.metadata.version, ("torch", "transformers"))
        digest = hashlib.sha256(repr((str(self.folder), files, makers)).encode()).hexdigest()
        self._derived = cache_folder() / f"{Path(name).name}-{digest[:12]}"

    def _files(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if path.is_file()]

    @property
    def generates(self) -> bool:
        return self._architecture.endswith(_GENERATORS)

    @property
    def dtype(self) -> str:
        """The type that its weights are stored in."""
        stored = self.config.get("dtype") or self.config.get("torch_dtype")
        return next((name for name, long in TORCH_TYPES.items() if long == stored), "f32")

    def load(self, dtype: str = "f32", **options: Any) -> Any:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        kind = "AutoModel" if self._architecture.endswith(_TRAINERS) else self._architecture
        torch.manual_seed(0)  # a layer that the checkpoint lacks must be the same in every process
        model = getattr(transformers, kind, transformers.AutoModel).from_pretrained(
            self.folder, dtype=getattr(torch, TORCH_TYPES[dtype]), trust_remote_code=False, **options
        )
        model.config.use_cache = self.generates
        if self.generates:  # greedy, with no token that ends it early
            model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
        return model.eval().requires_grad_(False)

    def derived(self, name: str, write: Callable[[Path], object]) -> Path:
        """The file of this name, which `write` makes the first time. It may put others beside it."""
        folder = self._derived / name
        if not folder.exists():
            self._derived.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="draft-", dir=self._derived) as draft:
                write(Path(draft, name))
                if not folder.exists():  # another run may have been quicker
                    os.rename(draft, folder)
        return folder / name


def _is_local(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or Path(name).is_dir()


def _has_weights(folder: Path) -> bool:
    for index in folder.glob("model.safetensors.index.json"):
        return all((folder / part).exists() for part in json.loads(index.read_bytes())["weight_map"].values())
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def _download(name: str) -> Path:
    """The network is used only for a model that the Hub's own cache lacks."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub as hub

    try:
        config = hub.try_to_load_from_cache(name, "config.json")
        if isinstance(config, str) and _has_weights(Path(config).parent):
            return Path(config).parent
        for weights in _WEIGHTS:
            wanted = ["*.json", "*.txt", "*.model", weights]
            folder = Path(hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*"))
            if _has_weights(folder):
                return folder
    except Exception as error:  # its errors have no common class
        reason = str(error).strip().partition("\n")[0]
        raise InvalidArguments(f"it is not a folder, and cannot be downloaded: {reason}") from None
    raise InvalidArguments("it has no weights for PyTorch")
