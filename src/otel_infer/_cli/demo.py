"""otel-infer demo"""

from typing import Any

import click

from otel_infer._cli.options import measuring_options


@click.command(context_settings={"show_default": True})
@measuring_options
@click.option("--verdicts", is_flag=True, help="Serve it, slow some runs, and say why each was.")
def demo(verdicts: bool, **options: Any) -> None:
    """Profile a small model that is built on the spot. Needs no network."""
    from otel_infer._cli.measuring import Measurement
    from otel_infer._cli.subjects import needing

    measurement = Measurement(name="demo", dims={"batch": 1}, **options)
    with needing("onnxruntime"):
        from otel_infer._runtimes.onnxruntime.demo_model import write_demo_model
    measurement.check()
    model = measurement.out / "demo.onnx"
    write_demo_model(model, with_suppression=verdicts)
    if verdicts:
        from otel_infer._cli.demo_service import serve

        serve(measurement, model)
    else:
        measurement.run(model)
    if not measurement.otlp_endpoint:
        click.echo("To see it in Jaeger or Tempo, add --otlp-endpoint http://localhost:4318")
    click.echo("To profile a model of your own: otel-infer profile MODEL.onnx")
