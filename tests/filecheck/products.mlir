// RUN: fxmlir-opt %s --split-input-file --effects --decompose=products=fused --canonicalize --cse --fuse --schedule | FileCheck %s
// RUN: fxmlir-opt %s --split-input-file --effects --decompose | FileCheck %s --check-prefix=NATIVE

!x = tensor<2x128xf32>
!w = tensor<48x128xf32>
!y = tensor<2x48xf32>

// NATIVE: "aten.linear.default"{{.*}}fx.reason = "matrix product

// The left operand is computed once, in a part of its own, and what follows is the epilogue.
// CHECK-LABEL: @a_prologue_and_an_epilogue
// CHECK-NEXT: graph.call
// CHECK-NEXT: return
// CHECK: fx.exp
// CHECK-NEXT: %[[SCRATCH:.+]] = "fx.materialize"
// CHECK: "fx.read"(%[[SCRATCH]])
// CHECK: fx.contract
// CHECK: fx.neg
// CHECK-NEXT: "fx.materialize"{{.*}}part = 1

// CHECK: kernel.roles = ["in", "in", "out", "scratch"]
// CHECK: kernel.nest
// CHECK: math.exp
// CHECK: phase = 0
// CHECK: kernel.grid
// CHECK: kernel.dot{{.*}}lane_axis = "k0"
// CHECK: arith.negf
// CHECK: phase = 1
func.func @a_prologue_and_an_epilogue(%x: !x, %w: !w) -> !y {
  %left = "aten.exp.default"(%x) : (!x) -> !x
  %y = "aten.linear.default"(%left, %w) : (!x, !w) -> !y
  %z = "aten.neg.default"(%y) : (!y) -> !y
  return %z : !y
}

// -----

!x = tensor<600x768xf32>
!w = tensor<768x512xf32>
!y = tensor<600x512xf32>

// CHECK-LABEL: @many_rows_take_the_depth_in_blocks
// CHECK: kernel.for
// CHECK-NOT: kernel.stage
// CHECK: kernel.dot{{.*}}lane_axis = "n"{{.*}}placement = "copied"{{.*}}tile = [6, 16]
// CHECK: carries = {{\[\[}}"m", "n"]], extent = 2
module attributes {fx.vector_bits = 256} {
  func.func @many_rows_take_the_depth_in_blocks(%x: !x, %w: !w) -> !y {
    %y = "aten.mm.default"(%x, %w) : (!x, !w) -> !y
    return %y : !y
  }
}

// -----

!q = tensor<1x2x200x64xf32>

// CHECK-LABEL: @causal_attention_skips_blocks
// CHECK: fx.contract
// CHECK: fx.attend
// CHECK: kernel.roles = ["in", "in", "in", "out"]
// CHECK: kernel.for
// CHECK: kernel.continue_if
// CHECK: kernel.dot{{.*}}placement = "transposed"
// CHECK: math.exp
// CHECK: kernel.dot
// CHECK: carries = {{\[\[}}"m"], ["m"], ["m", "n"]]
func.func @causal_attention_skips_blocks(%q: !q, %k: !q, %v: !q) -> !q {
  %y = "aten.scaled_dot_product_attention.default"(%q, %k, %v) {is_causal = true} : (!q, !q, !q) -> !q
  return %y : !q
}

// -----

!q = tensor<1x2x200x64xf32>

// CHECK-LABEL: @attention_with_no_mask_does_not
// CHECK: kernel.for
// CHECK-NOT: kernel.continue_if
// CHECK: kernel.yield
func.func @attention_with_no_mask_does_not(%q: !q, %k: !q, %v: !q) -> !q {
  %y = "aten.scaled_dot_product_attention.default"(%q, %k, %v) : (!q, !q, !q) -> !q
  return %y : !q
}

// -----

!q = tensor<1x1x1x64xf32>
!k = tensor<1x1x2000x64xf32>

// CHECK-LABEL: @one_query_splits_a_long_cache
// CHECK: kernel.roles = ["in", "in", "in", "out", "scratch", "scratch", "scratch"]
// CHECK: kernel.dot
// CHECK: extents = [4]{{.*}}phase = 0
// CHECK-NOT: kernel.dot
// CHECK: phase = 1
func.func @one_query_splits_a_long_cache(%q: !q, %k: !k, %v: !k) -> !q {
  %y = "aten.scaled_dot_product_attention.default"(%q, %k, %v) : (!q, !k, !k) -> !q
  return %y : !q
}
