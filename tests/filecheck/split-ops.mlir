// RUN: fxmlir-opt %s --effects --split-ops | FileCheck %s

!a = tensor<4xf32>
!b = tensor<2x3xf32>

// CHECK-LABEL: @a_list_op_becomes_one_for_each_tensor
// CHECK: "aten.mul_.Scalar"(%{{.*}} -> tensor<4xf32>
// CHECK: "aten.mul_.Scalar"(%{{.*}} -> tensor<2x3xf32>
// CHECK-NOT: _foreach_mul_.Scalar"
func.func @a_list_op_becomes_one_for_each_tensor(%a: !a, %b: !b) {
  %0 = "aten._foreach_mul_.Scalar"(%a, %b) {fx.effect = "ordered", fx.node = "scale", fx.writes = [0, 1], scalar = 2.0, self = [0 : index, 1 : index]} : (!a, !b) -> !fx.object
  return
}

// CHECK-LABEL: @dropout_keeps_its_draw
// CHECK: "aten.bernoulli_.float"
// CHECK: "aten.mul.Tensor"
func.func @dropout_keeps_its_draw(%a: !a) -> !a {
  %0 = "aten.dropout.default"(%a) {fx.effect = "random", fx.node = "dropout", p = 0.25, train = true} : (!a) -> !a
  return %0 : !a
}

// CHECK-LABEL: @dropout_of_everything_stays
// CHECK-NEXT: "aten.dropout.default"
func.func @dropout_of_everything_stays(%a: !a) -> !a {
  %0 = "aten.dropout.default"(%a) {fx.effect = "random", fx.node = "dropout", p = 1.0, train = true} : (!a) -> !a
  return %0 : !a
}
