"""The exporters, each of which takes finished runs to one destination.

To add one, with `summary.py` as the example:

1. In a new module here, subclass `Exporter` of `_delivery/channel.py`. Write `span_count`, and
   `export`, which calls `delivery.delivered` for what has arrived. The channel gives it a queue,
   a thread and its counts, and keeps its faults from the inference.
2. Add its setting to `Settings` and `read_settings` in `_setup/settings.py`, to `FILE_SETTINGS` if
   it names a file, and to `configure`.
3. For a file, make it in `Destinations.open_files`, in `_setup/destinations.py`, and put its
   channel in `local_channels` or `every_run_channels`. A table that `flush` writes also joins
   `_tables`. One that takes only sampled spans, as OTLP does, is chosen in `_setup/routing.py`.
"""
