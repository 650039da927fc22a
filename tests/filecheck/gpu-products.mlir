// RUN: fxmlir-opt %s --split-input-file --target=simulate --effects --decompose=products=fused --canonicalize --cse --fuse --schedule | FileCheck %s

!x = tensor<2x1024xbf16>
!w = tensor<64x1024xbf16>
!y = tensor<2x64xbf16>

// CHECK-LABEL: @few_rows_split_the_depth
// CHECK: kernel.roles = ["in", "in", "out", "scratch"]
// CHECK: "kernel.dot"{{.*}}(bf16, bf16, f32) -> f32
// CHECK: block_sizes = [16, 64, 64], extents = [4], phase = 0 : i64, stages = 4
// CHECK-COUNT-4: arith.addf
// CHECK: phase = 1
module attributes {fx.tries_products = true} {
  func.func @few_rows_split_the_depth(%x: !x, %w: !w) -> !y {
    %y = "aten.linear.default"(%x, %w) : (!x, !w) -> !y
    return %y : !y
  }
}

// -----

!x = tensor<200x1024xbf16>
!w = tensor<64x1024xbf16>
!y = tensor<200x64xbf16>

// CHECK-LABEL: @many_rows_loop_over_the_same_pieces
// CHECK: kernel.roles = ["in", "in", "out"]
// CHECK: kernel.for
// CHECK: kernel.for
// CHECK: kernel.dot
// CHECK: extent = 4
// CHECK-NEXT: arith.addf
// CHECK: extent = 4
module attributes {fx.tries_products = true} {
  func.func @many_rows_loop_over_the_same_pieces(%x: !x, %w: !w) -> !y {
    %y = "aten.linear.default"(%x, %w) : (!x, !w) -> !y
    return %y : !y
  }
}

// -----

!x = tensor<16x16xbf16>

// CHECK-LABEL: @a_plain_weight_stays_with_cublas
// CHECK: "aten.linear.default"{{.*}}needs a quantised weight
func.func @a_plain_weight_stays_with_cublas(%x: !x, %w: !x) -> !x {
  %y = "aten.linear.default"(%x, %w) : (!x, !x) -> !x
  return %y : !x
}
