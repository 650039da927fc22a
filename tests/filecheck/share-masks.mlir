// RUN: fxmlir-opt %s --effects --share-masks | FileCheck %s

!t = tensor<1x2x4x8xf32>
!m = tensor<4x4xi1>

// CHECK-LABEL: @two_layers_get_one_bias
// CHECK: %[[BIAS:.+]] = "aten.masked_fill.Scalar"
// CHECK-NEXT: "aten.scaled_dot_product_attention.default"({{.*}}, %[[BIAS]])
// CHECK-NEXT: "aten.scaled_dot_product_attention.default"({{.*}}, %[[BIAS]])
func.func @two_layers_get_one_bias(%x: !t, %mask: !m) -> !t {
  %y = "aten.scaled_dot_product_attention.default"(%x, %x, %x, %mask) : (!t, !t, !t, !m) -> !t
  %z = "aten.scaled_dot_product_attention.default"(%y, %y, %y, %mask) : (!t, !t, !t, !m) -> !t
  return %z : !t
}

// CHECK-LABEL: @mask_that_changes_in_between_stays
// CHECK-NOT: masked_fill
func.func @mask_that_changes_in_between_stays(%x: !t, %mask: !m) -> !t {
  %y = "aten.scaled_dot_product_attention.default"(%x, %x, %x, %mask) : (!t, !t, !t, !m) -> !t
  %write = "aten.logical_not_.default"(%mask) {fx.writes = [0], fx.aliases = [0]} : (!m) -> !m
  %z = "aten.scaled_dot_product_attention.default"(%y, %y, %y, %mask) : (!t, !t, !t, !m) -> !t
  return %z : !t
}
