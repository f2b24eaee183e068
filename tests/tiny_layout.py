"""A tiny PP-DocLayoutV3 with random weights. transformers' defaults are the published model's sizes."""

import torch
import transformers as hf

from triptych.documents.layout_model.regions import CLASSES


def write(folder):
    widths = [16, 32, 32, 32]
    backbone = {
        "model_type": "hgnet_v2",
        "out_features": ["stage1", "stage2", "stage3", "stage4"],
        "stem_channels": [3, 8, 8],
        "hidden_sizes": widths,
        "stage_in_channels": [8, *widths[:-1]],
        "stage_mid_channels": [8] * 4,
        "stage_out_channels": widths,
        "stage_num_blocks": [1] * 4,
        "stage_numb_of_layers": [1] * 4,
    }
    config = hf.PPDocLayoutV3Config(
        backbone_config=backbone,
        num_labels=len(CLASSES),
        encoder_in_channels=widths[1:],
        decoder_in_channels=[32] * 3,
        mask_feature_channels=[16, 16],
        x4_feat_dim=widths[0],
        decoder_layers=2,
        num_queries=12,
        **dict.fromkeys(("encoder_hidden_dim", "encoder_ffn_dim", "d_model", "decoder_ffn_dim"), 32),
    )
    torch.manual_seed(0)
    model = hf.PPDocLayoutV3ForObjectDetection(config)
    # transformers' own initialisation gives every query nearly the same score and box.
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(0, weight[0].numel() ** -0.5)
    model.model.enc_score_head.bias.data.fill_(-2)
    # A parser reads no picture, so a page of pictures alone would test little.
    model.model.enc_score_head.bias.data[[label == "picture" for label in CLASSES.values()]] = -20
    model.save_pretrained(folder)
    hf.PPDocLayoutV3ImageProcessor(size={"height": 160, "width": 160}).save_pretrained(folder)
    return folder
