"""Makes one run of one job, with the settings of its environment."""

import otel_infer as oi

with oi.configure().run("m") as run, run.job(oi.Job("a")):
    pass
