"""PyTorch: makes a job of each submodule's call, each compiled subgraph, or each operator."""
