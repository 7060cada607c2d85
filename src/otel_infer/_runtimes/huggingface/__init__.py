"""Hugging Face: instruments the models in an object, and makes stages around runs."""
