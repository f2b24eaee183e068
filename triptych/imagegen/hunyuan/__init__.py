"""HunyuanImage-3: one backbone reasons about an image in the decoder stage, and denoises it in the diffusion stage."""
