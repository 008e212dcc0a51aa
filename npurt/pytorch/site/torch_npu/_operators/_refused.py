"""The vendor's operators that libraries use by name, and that have no reference version here."""

from torch_npu._refusal import refused_function

_NAMES = """
    _npu_flash_attention _npu_paged_attention _npu_reshape_and_cache _npu_rotary_embedding empty_with_format
    empty_with_swapped_memory fast_gelu npu_add_rms_norm npu_add_rms_norm_dynamic_quant npu_add_rms_norm_quant
    npu_all_gather_base_mm npu_alloc_float_status npu_anti_quant npu_apply_adam npu_apply_adam_w
    npu_apply_rotary_pos_emb npu_attention_to_ffn npu_attention_update npu_clear_float_status npu_confusion_transpose
    npu_convert_weight_to_int4pack npu_cross_entropy_loss npu_dequant_swiglu_quant npu_dropout_with_add_softmax
    npu_dynamic_mx_quant npu_dynamic_quant npu_fast_gelu npu_ffn npu_ffn_to_attention npu_fused_attention_score
    npu_fused_infer_attention_score npu_fused_infer_attention_score_v2 npu_fusion_attention_grad
    npu_fusion_attention_v3 npu_geglu npu_gelu npu_gemma_rms_norm npu_get_float_status npu_group_norm_silu
    npu_grouped_matmul npu_grouped_matmul_finalize_routing npu_grouped_matmul_swiglu_quant
    npu_grouped_matmul_swiglu_quant_v2 npu_incre_flash_attention npu_interleave_rope npu_kv_rmsnorm_rope_cache
    npu_lightning_indexer npu_linear npu_mla_prolog npu_mla_prolog_v2 npu_mla_prolog_v3 npu_mm_all_reduce_base
    npu_mm_reduce_scatter_base npu_moe_compute_expert_tokens npu_moe_distribute_combine npu_moe_distribute_combine_v2
    npu_moe_distribute_dispatch npu_moe_distribute_dispatch_v2 npu_moe_finalize_routing npu_moe_gating_top_k
    npu_moe_gating_top_k_softmax npu_moe_init_routing npu_moe_init_routing_v2 npu_moe_re_routing npu_moe_token_permute
    npu_moe_token_unpermute npu_mrope npu_prefetch npu_prompt_flash_attention npu_quant_matmul npu_quantize
    npu_recurrent_gated_delta_rule npu_rms_norm_quant npu_scaled_masked_softmax npu_scatter_nd_update
    npu_scatter_nd_update_ npu_scatter_pa_kv_cache npu_silu npu_sparse_flash_attention npu_swiglu_quant
    npu_top_k_top_p npu_trans_quant_param npu_transpose npu_transpose_batchmatmul npu_weight_quant_batchmatmul
    scatter_update scatter_update_
"""
_ADVICE = (
    "of the fused operators it has npu_rms_norm, npu_swiglu, npu_rotary_mul and npu_fusion_attention. Use torch's own "
    "operators, or assign a version written with them to this name"
)

REFUSED = {name: refused_function(f"torch_npu.{name}", _ADVICE) for name in _NAMES.split()}
