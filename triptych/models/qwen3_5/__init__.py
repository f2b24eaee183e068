"""Qwen3.5 and Qwen3.6, dense and MoE. Three of every four layers are Gated DeltaNet layers."""
