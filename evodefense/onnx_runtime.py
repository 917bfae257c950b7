"""The one place that loads ONNX Runtime, which sends telemetry unless told not to."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any


def runtime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    module: ModuleType = onnxruntime
    return module


def open_session(path: Path, threads: int, without: Sequence[str] = ()) -> Any:
    ort = runtime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Every call has a new length, so remembered allocation plans would only pile up.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers = ["CPUExecutionProvider"]
    return ort.InferenceSession(str(path), options, providers, disabled_optimizers=list(without))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
