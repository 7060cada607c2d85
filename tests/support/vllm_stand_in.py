"""A model and a worker that compute nothing, so that vLLM's real engine runs on any machine.

Run as a program, this is the `vllm` command with that model registered.
"""

import json
import time
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from vllm import ModelRegistry
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

WORDS = 1000  # "w0" to "w999"
OPTIONS = {
    "served_model_name": "stand-in",
    "worker_cls": "support.vllm_stand_in.Worker",
    # By its path, or the CPU platform would start one more process, to import everything again.
    "distributed_executor_backend": "vllm.v1.executor.uniproc_executor.UniProcExecutor",
    "block_size": 32,
    "max_model_len": 4096,
    "max_num_batched_tokens": 4096,
}


class Model(torch.nn.Module):
    """Has the methods by which vLLM knows a model that generates text."""

    def __init__(self, vllm_config=None, prefix=""):
        super().__init__()

    def embed_input_ids(self, input_ids):
        return input_ids

    def forward(self, input_ids, positions):
        return input_ids

    def compute_logits(self, hidden_states):
        return hidden_states


# As a class, since vLLM inspects one that is given by name in a process of its own.
ModelRegistry.register_model("StandInForCausalLM", Model)


def write_model(folder):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    config = {"architectures": ["StandInForCausalLM"], "model_type": "gpt2", "n_positions": 4096}
    config |= {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"w{id}": id for id in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    return str(folder)


class _Pending(AsyncModelRunnerOutput):
    """A step that has been launched. Its time passes when the engine waits for it, as on a GPU."""

    def __init__(self, output, wait):
        self._output, self._wait = output, wait

    def get_output(self):
        self._wait()
        return self._output

    def get_kv_connector_output(self):
        return None


class Worker(WorkerBase):
    """A step takes 10 ms, 0.2 more for each token, and a little for the context."""

    @staticmethod
    def spend(milliseconds):
        """Let a step's time pass. A test replaces this, to move its clock."""
        time.sleep(milliseconds / 1000)

    def init_device(self):
        self._lengths = {}

    def load_model(self, **options):
        self._model = Model()

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_spec(self):
        shape = {"block_size": self.cache_config.block_size, "num_kv_heads": 1, "head_size": 64}
        return {"layers.0": FullAttentionSpec(**shape, dtype=torch.bfloat16)}

    def determine_available_memory(self):
        return 2**25

    def compile_or_warm_up_model(self):
        with torch.inference_mode():
            self._model(torch.zeros(1), None)
        return CompilationTimes(0.0, 0.0)

    def _ignore(self, *args, **kwargs):
        pass

    initialize_from_config = update_max_model_len = reset_encoder_cache = _ignore
    get_kv_connector_handshake_metadata = _ignore

    def execute_model(self, step):
        tokens, old = step.num_scheduled_tokens, step.scheduled_cached_reqs
        computed = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        for id in step.finished_req_ids:
            self._lengths.pop(id, None)
        for new in step.scheduled_new_reqs:
            self._lengths[new.req_id] = len(new.prompt_token_ids)
            computed[new.req_id] = new.num_computed_tokens
        sampled = []
        for id, count in tokens.items():
            end = computed[id] + count
            sampled.append([1 + end % (WORDS - 1)] if end >= self._lengths[id] else [])
            self._lengths[id] = max(self._lengths[id], end + len(sampled[-1]))
        indexes = {id: index for index, id in enumerate(tokens)}
        self._output = ModelRunnerOutput(list(tokens), indexes, sampled_token_ids=sampled)
        self._milliseconds = 10 + 0.2 * sum(tokens.values()) + sum(computed.values()) / 2000
        return None if tokens else self._output

    def sample_tokens(self, grammar):
        milliseconds = self._milliseconds
        return _Pending(self._output, lambda: Worker.spend(milliseconds))


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
