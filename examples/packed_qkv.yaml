# Stages give the order, whatever the order here.
transforms:
  swap_attention: {stage: cache_init, run_shape_prop: true}
  pack_qkv: {stage: pattern_matcher}
  mlir_elementwise_fusion: {stage: post_load_fusion, enabled: true, run_shape_prop: false, bypass_ops: []}
