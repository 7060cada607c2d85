"""The adapter for llama.cpp, through llama-cpp-python."""
