"""The code that comes with a model. Importing it writes the file `marker`."""

from pathlib import Path

import transformers

Path("marker").touch()


class Settings(transformers.BertConfig):
    model_type = "own"


class Own(transformers.BertModel):
    config_class = Settings
