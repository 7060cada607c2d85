"""The errors that setting up can raise. Nothing raises them during a run."""


class OtelInferError(Exception):
    """The base of this package's errors. The message is one line that names the cause."""


class ConfigurationError(OtelInferError, ValueError):
    """An argument or an environment variable cannot be used."""


class ExecTimeError(OtelInferError):
    """An exec-time table cannot be read or written. The file is left as it was."""


class ModelError(OtelInferError):
    """A model cannot be loaded, given inputs or run."""


class ProfileError(OtelInferError):
    """A profile or a trace cannot be read, or holds nothing to analyse."""
