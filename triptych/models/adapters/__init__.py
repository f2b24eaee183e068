"""LoRA adapters in peft's layout. The encoder stage applies the encoder's layers, and vLLM the decoder's."""
