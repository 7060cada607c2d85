"""The refusal to run code that comes with a model."""

from otel_infer._util.errors import ConfigurationError


class OwnCodeError(ConfigurationError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"this model could run code of its own: {reason}. "
            "If you trust whoever made it, pass --trust-model-code"
        )
