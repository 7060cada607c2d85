"""ONNX Runtime: a hook in the step that launches each kernel times every node."""
