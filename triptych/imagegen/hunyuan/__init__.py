"""HunyuanImage-3: one backbone reasons about a picture in the decoder stage, and draws it in the diffusion stage."""
