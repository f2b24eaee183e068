"""LoRA adapters in peft's layout. The encoder applies the part for the tower, and vLLM the rest."""
