"""What apex cast among the functions of ``torch.nn.functional``."""

import torch.nn.functional

MODULE = torch.nn.functional

FP16_FUNCS = """
    conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d linear
""".split()

FP32_FUNCS = """
    binary_cross_entropy_with_logits cosine_embedding_loss cosine_similarity cross_entropy ctc_loss
    gelu grid_sample group_norm hinge_embedding_loss interpolate kl_div l1_loss layer_norm
    local_response_norm log_softmax margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss multilabel_soft_margin_loss nll_loss normalize poisson_nll_loss
    smooth_l1_loss soft_margin_loss softmax softmin softplus triplet_margin_loss
""".split()

#: What apex refused on half input. Here it runs in fp32, whether it is listed or not.
BANNED_FUNCS = [("binary_cross_entropy", "Use BCEWithLogitsLoss, which is safe in half precision.")]
