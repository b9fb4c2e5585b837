"""What PEFT's adapters need of a quantized base: merging into it, and being saved and loaded with it."""
