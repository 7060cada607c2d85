"""Real models from Hugging Face."""

from support.needs import need, need_module

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"


def downloaded(load, name, **arguments):
    try:
        return load(name, **arguments)
    except OSError as error:
        return need(False, f"{name} from Hugging Face ({type(error).__name__})")


def pretrained(kind, name):
    transformers = need_module("transformers", "transformers")
    return downloaded(getattr(transformers, kind).from_pretrained, name).eval()
