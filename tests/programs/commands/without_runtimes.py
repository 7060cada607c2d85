"""`otel-infer`, on a machine that has no runtime. That also spares `doctor` their trials."""

import sys

from otel_infer._auto.startup.sitecustomize import OWN_RUNTIMES
from otel_infer._tools.cli.main import main

sys.modules.update(dict.fromkeys(OWN_RUNTIMES))
main()
