from otel_infer._tools.cli.main import main

main()
