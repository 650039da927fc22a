transforms:
  reinplace_scatters: {stage: pattern_matcher, enabled: false}
  fold_repeated_kv: {stage: pattern_matcher}
  share_attention_masks: {stage: pattern_matcher}
  fold_constants: {stage: post_load_fusion, enabled: false}
  fuse_addmm: {stage: post_load_fusion}
  mlir_elementwise_fusion: {stage: post_load_fusion, run_shape_prop: false, bypass_ops: []}
