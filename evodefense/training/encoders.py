"""Tune any sentence-transformers encoder, and export it for `detectors.encoder`."""

import copy
import logging
import random
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from torch.nn import functional
from tqdm import tqdm

from evodefense.detectors.encoder import SENTENCEPIECE, Tokenizer
from evodefense.detectors.views import Tokens
from evodefense.errors import ConfigError
from evodefense.files import write_json
from evodefense.onnx_runtime import runtime
from evodefense.training.hardware import fast_bf16
from evodefense.training.samples import TASKS, Sample

BASE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
BASE_REVISION = "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
_BASE_TABLE = "embeddings.word_embeddings.weight"
_BATCH = 32
_ANCHOR = 1.0
_LOWER_LAYERS = re.compile(r"embeddings\.|\.layers?\.[0-2]\.")


class _Body(torch.nn.Module):  # type: ignore[misc]
    """An encoder from its word vectors on, which is the part that is tuned and exported."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        first, *rest = model
        self.transformer, self.rest = first.auto_model, torch.nn.ModuleList(rest)

    def forward(self, words: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        states = self.transformer(inputs_embeds=words, attention_mask=mask)[0]
        mask = torch.ones_like(words[..., 0], dtype=torch.long) if mask is None else mask
        found = {"token_embeddings": states, "attention_mask": mask}
        for module in self.rest:
            found = module(found)
        return found["sentence_embedding"]


class Tunable:
    """An encoder under training. Its word table stays frozen, so that it need not be stored."""

    def __init__(self, name: str, out: Path) -> None:
        self._name, self._out = name, out
        try:
            model = SentenceTransformer(name, revision=BASE_REVISION if name == BASE else None)
        except OSError as error:
            raise ConfigError(f"Cannot load the encoder {name!r}: {error}") from error
        self.body = _Body(model.float())
        self._device = model.device
        self._table = self.body.transformer.get_input_embeddings().requires_grad_(False)
        out.mkdir(parents=True, exist_ok=True)
        if name == BASE:
            self._tokenizer = Path(hf_hub_download(BASE, SENTENCEPIECE, revision=BASE_REVISION))
        else:
            self._tokenizer = out / "tokenizer.json"
            model.tokenizer.backend_tokenizer.save(str(self._tokenizer))
        self.tokenize = Tokenizer(self._tokenizer)
        framed, bare = model.tokenizer("a")["input_ids"], self.tokenize("a")
        start = framed.index(bare[0])
        self._before, self._after = framed[:start], framed[start + len(bare) :]

    def _embed(self, views: Sequence[Tokens], body: torch.nn.Module) -> torch.Tensor:
        rows = [torch.tensor([*self._before, *view, *self._after]) for view in views]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        ids = functional.pad(ids, (0, -ids.shape[1] % 8))  # few shapes, so kernels are reused
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        with torch.autocast(self._device.type, torch.bfloat16, enabled=fast_bf16()):
            vectors = body(self._table(ids.to(self._device)), mask.long().to(self._device))
        return functional.normalize(vectors.float(), dim=-1)

    def _optimise(
        self, batches: Sequence[Any], loss: Callable[[Any], torch.Tensor], groups: list[Any]
    ) -> None:
        optimiser = torch.optim.AdamW(groups, fused=True)
        steps = len(batches)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min((step + 1) / (0.06 * steps + 1), 1 - step / (steps + 1))
        )
        for batch in (bar := tqdm(batches, desc="Tuning the encoder", mininterval=5)):
            value = loss(batch)
            value.backward()
            torch.nn.utils.clip_grad_norm_(self.body.parameters(), 1.0)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
            bar.set_postfix(loss=f"{value.item():.3f}", refresh=False)

    def tune(self, samples: list[Sample], rate: float, rng: random.Random) -> None:
        """Train on every task at once, anchored to the original vectors.

        The anchor and the frozen lower layers keep languages aligned, and vectors good for recall.
        """
        original = copy.deepcopy(self.body, {id(self._table): self._table}).eval()
        for name, weight in self.body.named_parameters():
            if _LOWER_LAYERS.search(name):
                weight.requires_grad_(False)
        with torch.no_grad():
            width = self._embed([samples[0].view], original).shape[1]
        head = torch.nn.Linear(width, len(TASKS), device=self._device)

        def loss(batch: list[Sample]) -> torch.Tensor:
            views = [sample.view for sample in batch]
            vectors = self._embed(views, self.body)
            targets = torch.tensor([s.targets for s in batch], device=self._device).float()
            known = ~targets.isnan()
            value = functional.binary_cross_entropy_with_logits(
                head(vectors * 16)[known], targets[known] * 0.98 + 0.01
            )
            with torch.no_grad():
                anchors = self._embed(views[:6], original)
            return value + _ANCHOR * (1 - (vectors[:6] * anchors).sum(-1)).mean()

        groups = [
            {"params": [p for p in self.body.parameters() if p.requires_grad], "lr": rate},
            {"params": head.parameters(), "lr": 2e-3},
        ]
        self.body.eval()  # no dropout: it costs a third of a CPU step, and views are noised anyway
        self._optimise(list(_by_length(samples, rng)), loss, groups)

    def setfit(self, views: list[tuple[Tokens, bool]], rate: float, rng: random.Random) -> None:
        """The paper's recipe: an epoch of cosine-similarity loss on balanced pairs, batch 16."""
        sides = [[view for view, unsafe in views if unsafe == side] for side in (False, True)]
        pairs = [
            (rng.choice(sides[index % 2]), rng.choice(sides[(index + different) % 2]), different)
            for index in range(len(views))
            for different in (0, 1)
        ]
        rng.shuffle(pairs)

        def loss(batch: list[tuple[Tokens, Tokens, int]]) -> torch.Tensor:
            left, right, different = zip(*batch, strict=True)
            cosine = (self._embed(left, self.body) * self._embed(right, self.body)).sum(-1)
            return functional.mse_loss(cosine, 1.0 - torch.tensor(different, device=self._device))

        self.body.train()
        batches = [pairs[start : start + 16] for start in range(0, len(pairs), 16)]
        self._optimise(batches, loss, [{"params": self.body.parameters(), "lr": rate}])

    def export(self) -> None:
        runtime()
        from onnxruntime.quantization import QuantType, quantize_dynamic

        body = self.body.cpu().eval()
        body.transformer.set_attn_implementation("eager")
        example = self._table.weight[None, :12].detach().clone()
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            logging.disable(logging.WARNING)
            try:
                torch.onnx.export(
                    body,
                    (example,),
                    full := f"{scratch}/body.onnx",
                    input_names=["words"],
                    dynamic_axes={"words": {1: "length"}},
                    dynamo=False,
                )
                # Seven-bit weights cannot overflow on processors that lack VNNI.
                quantize_dynamic(
                    full,
                    small := f"{scratch}/int8.onnx",
                    op_types_to_quantize=["MatMul"],
                    per_channel=True,
                    reduce_range=True,
                    weight_type=QuantType.QInt8,
                )
            finally:
                logging.disable(logging.NOTSET)
            shutil.copyfile(small, self._out / "body.onnx")
        config = {"base": self._name, "revision": BASE_REVISION, "table": _BASE_TABLE}
        if self._name != BASE:
            config["revision"] = ""
            save_file({_BASE_TABLE: self._table.weight.data}, self._out / "model.safetensors")
        frame = {"tokenizer": self._tokenizer.name, "before": self._before, "after": self._after}
        write_json(self._out / "encoder.json", config | frame)


def _by_length(samples: list[Sample], rng: random.Random) -> Iterator[list[Sample]]:
    """Shuffled batches of views of like length, which need little padding."""
    for start in range(0, len(samples), _BATCH * 40):
        pool = sorted(samples[start : start + _BATCH * 40], key=lambda sample: len(sample.view))
        batches = [pool[i : i + _BATCH] for i in range(0, len(pool), _BATCH)]
        rng.shuffle(batches)
        for batch in batches:
            yield rng.sample(batch, len(batch))
