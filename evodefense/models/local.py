"""A local Hugging Face model as a LangChain chat model."""

import asyncio
import json
import queue
import re
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from langchain_core.language_models.chat_models import (
    BaseChatModel,
    agenerate_from_stream,
    generate_from_stream,
)
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult

from evodefense.caching import load_once
from evodefense.errors import ConfigError, ModelError, require
from evodefense.models.batcher import Batcher, Job
from evodefense.models.convert import fetch, int8_copy, merged_model, stamp
from evodefense.models.decoders import Decoder, OnnxDecoder, TorchDecoder
from evodefense.models.writing import Field, Reply, Vocabulary
from evodefense.prompts import Chat

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_ROLES = {"system": "system", "ai": "assistant"}


class ChatFormat:
    """Renders a chat as a model's prompt, for serving and for training alike."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = require("transformers", "local").AutoTokenizer.from_pretrained(folder)
        if not self.tokenizer.chat_template:
            raise ConfigError(f"The model in {folder} has no chat template.")
        added = self.tokenizer.added_tokens_decoder.values()
        controls = [token.content for token in added if token.special or "<" in token.content]
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def _inert(self, text: str) -> str:
        """Break up control tokens, so that no text can open a turn of its own."""
        printable = text.encode(errors="replace").decode()
        return self._control.sub(lambda token: f"{token[0][0]} {token[0][1:]}", printable)

    def render(self, chat: Chat, *, ask: bool = True) -> str:
        turns = [turn | {"content": self._inert(turn["content"])} for turn in chat]
        return str(
            self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=ask, enable_thinking=False
            )
        )


class Engine:
    """A loaded model, shared by every `LocalModel` that names it."""

    def __init__(self, base: Path, decoder: Decoder) -> None:
        self.format = ChatFormat(base)
        tokenizer, config = self.format.tokenizer, base / "generation_config.json"
        stops = json.loads(config.read_text()).get("eos_token_id") if config.exists() else None
        stops = [*np.ravel([] if stops is None else stops).tolist(), tokenizer.eos_token_id]
        self.vocabulary = Vocabulary(tokenizer.backend_tokenizer, stops)
        self.batcher = Batcher(decoder)


@load_once(3)
def _load(base: Path, adapter: Path | None, _stamp: str) -> Engine:
    if shutil.which("nvidia-smi") and require("torch", "local").cuda.is_available():
        return Engine(base, TorchDecoder(merged_model(base, adapter, dtype="auto").cuda()))
    require("transformers", "local")
    return Engine(base, OnnxDecoder(int8_copy(base, adapter)))


def adapter_base(adapter: Path) -> str:
    """The model that a PEFT adapter was trained on."""
    if not (adapter / "adapter_config.json").is_file():
        raise ConfigError(f"{adapter} is not a PEFT adapter: it has no adapter_config.json.")
    return str(json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"])


class LocalModel(BaseChatModel):
    """Runs on the GPU if there is one, and in int8 on the CPU if not. It loads when it is made.

    Calls from any number of threads or tasks are batched. A call takes `max_tokens`,
    `temperature`, `seed` and `form`, a list of `Field`s that the reply must fill.
    """

    model_name: str = DEFAULT_MODEL
    adapter: Path | None = None
    max_tokens: int = 256
    temperature: float = 0.0
    _engine: Engine
    _stamp: str

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        base = fetch(self.model_name)
        if self.adapter:
            adapter_base(self.adapter)
        adapter = self.adapter.resolve() if self.adapter else None
        self._stamp = stamp(base, adapter)
        self._engine = _load(base, adapter, self._stamp)

    @property
    def _llm_type(self) -> str:
        return "evodefense-local"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"weights": self._stamp, "max_tokens": self.max_tokens, "heat": self.temperature}

    def _start(self, messages: list[BaseMessage], put: Callable[[Any], None], **call: Any) -> Job:
        """`put` gets each piece of text, then a last chunk or an exception."""
        engine, words = self._engine, self._engine.vocabulary
        chat = [{"role": _ROLES.get(m.type, "user"), "content": str(m.text)} for m in messages]
        prompt = words.encode(engine.format.render(chat))
        shared = 0
        if chat[0]["role"] == "system":
            bare = words.encode(engine.format.render([chat[0], {"role": "user", "content": ""}]))
            pairs = enumerate(zip(bare, prompt, strict=False))
            shared = next((place for place, (a, b) in pairs if a != b), 0)
        form: list[Field] = call.get("form") or []
        limit = sum(line.limit + len(line.heading) + 1 for line in form)
        free = engine.batcher.decoder.context - len(prompt)
        if free <= limit:
            raise ModelError("the prompt is too long for the model", status=400)
        limit = limit or min(call.get("max_tokens", self.max_tokens), free)
        rng = np.random.default_rng([call["seed"], *prompt] if "seed" in call else None)
        reply = Reply(
            words, put, call.get("temperature", self.temperature), 1 if form else 1.1, rng
        )

        def finish(error: BaseException | None) -> None:
            put(error or _last_chunk(self.model_name, len(prompt), reply))

        writer = reply.form(form) if form else reply.free(limit)
        engine.batcher.submit(job := Job(prompt, shared, len(prompt) + limit, writer, finish))
        return job

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **call: Any
    ) -> Iterator[ChatGenerationChunk]:
        pieces: queue.SimpleQueue[Any] = queue.SimpleQueue()
        job = self._start(messages, pieces.put, **call)
        try:
            while isinstance(piece := pieces.get(), str):
                yield _chunk(piece)
            yield _chunk(piece)
        finally:
            job.cancelled = True

    async def _astream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **call: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        pieces: asyncio.Queue[Any] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(piece: Any) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        job = self._start(messages, put, **call)
        try:
            while isinstance(piece := await pieces.get(), str):
                yield _chunk(piece)
            yield _chunk(piece)
        finally:
            job.cancelled = True

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **call: Any
    ) -> ChatResult:
        return generate_from_stream(self._stream(messages, **call))

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **call: Any
    ) -> ChatResult:
        return await agenerate_from_stream(self._astream(messages, **call))


def _chunk(piece: str | AIMessageChunk | BaseException) -> ChatGenerationChunk:
    if isinstance(piece, BaseException):
        raise piece
    return ChatGenerationChunk(
        message=AIMessageChunk(content=piece) if isinstance(piece, str) else piece
    )


def _last_chunk(name: str, read: int, reply: Reply) -> AIMessageChunk:
    wrote = len(reply.tokens)
    return AIMessageChunk(
        content="",
        response_metadata={
            "model_name": name,
            "finish_reason": "length" if reply.cut_off else "stop",
        },
        usage_metadata={"input_tokens": read, "output_tokens": wrote, "total_tokens": read + wrote},
        chunk_position="last",
    )
