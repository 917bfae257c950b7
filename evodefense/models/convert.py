"""Get a Hugging Face model ready for its engine. The CPU's int8 copy is made once and cached."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from evodefense.errors import ConfigError, require
from evodefense.records import digest

_KEPT_COPIES = 8
_OPTIONS = ("prune_lm_head=true", "accuracy_level=4", "block_size=64", "hf_token=false")
_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]


def cache_folder() -> Path:
    return Path(os.environ.get("EVODEFENSE_CACHE") or user_cache_path("evodefense"))


def fetch(name: str) -> Path:
    """The folder of a model: `name` itself, or its download."""
    if Path(name).is_dir():
        return Path(name).resolve()
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        known = try_to_load_from_cache(name, "model.safetensors")
        if isinstance(known, str) and Path(known).with_name("tokenizer_config.json").exists():
            return Path(known).parent
        return Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["*/*"]))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{name!r} is neither a folder nor a model to download: {cause}"
        ) from None


def stamp(*folders: Path | None) -> str:
    """Changes when the weights do. Adapters are small and often copied, so their bytes count."""
    parts = []
    for path in sorted(p for folder in folders if folder for p in folder.glob("*.safetensors")):
        small = path.name.startswith("adapter")
        stat = path.stat()
        parts.append(path.read_bytes().decode("latin-1") if small else f"{path}{stat.st_mtime}")
    return digest(*parts, *_OPTIONS)


def merged_model(base: Path, adapter: Path | None, **options: Any) -> Any:
    model = require("transformers", "local").AutoModelForCausalLM.from_pretrained(base, **options)
    if adapter is None:
        return model
    return require("peft", "local").PeftModel.from_pretrained(model, adapter).merge_and_unload()


def int8_copy(base: Path, adapter: Path | None) -> Path:
    root = cache_folder() / "models"
    root.mkdir(parents=True, exist_ok=True)
    folder = root / stamp(base, adapter)
    if not folder.is_dir():
        with FileLock(root / ".lock"):
            if not folder.is_dir():
                _evict(root)
                _convert_apart(base, adapter, folder)
    folder.touch()
    return folder


def _evict(root: Path) -> None:
    copies = sorted(root.glob("[0-9a-f]*"), key=lambda path: path.stat().st_mtime)
    for stale in [*root.glob("tmp*"), *copies[: 1 - _KEPT_COPIES]]:
        shutil.rmtree(stale.rename(root / "tmp-evicted"), ignore_errors=True)


def _convert_apart(base: Path, adapter: Path | None, folder: Path) -> None:
    """In a process of its own, which takes its gigabytes and its chatter with it."""
    print("Converting the model to int8 (once; about half a minute)...", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, base, adapter or "", scratch],
            env=os.environ
            | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise ConfigError(f"Cannot convert {base} for the CPU engine: {cause}")
        (Path(scratch) / "int8").rename(folder)


def _convert(base: Path, adapter: Path | None, scratch: Path) -> None:
    import runpy

    if adapter:
        merged_model(base, adapter, dtype="float32").save_pretrained(scratch / "merged")
        tokenizer = require("transformers", "local").AutoTokenizer.from_pretrained(base)
        tokenizer.save_pretrained(base := scratch / "merged")
    require("onnxruntime_genai", "local")
    paths = ["-i", str(base), "-o", str(scratch / "int8"), "-c", str(scratch / "work")]
    sys.argv[1:] = [*paths, "-p", "int8", "-e", "cpu", "--extra_options", *_OPTIONS]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


if __name__ == "__main__":
    _convert(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2] else None, Path(sys.argv[3]))
