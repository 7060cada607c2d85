"""vLLM, whose requests and steps are traced from its scheduler."""
