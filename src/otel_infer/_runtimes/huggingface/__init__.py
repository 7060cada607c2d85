"""Hugging Face objects: it instruments the models inside them, and times what lies around."""
