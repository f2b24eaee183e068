"""HunyuanImage-3's networks. Their parameters have the published names, but for the backbone's."""
