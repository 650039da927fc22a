// RUN: fxmlir-opt %s --effects --fuse-addmm | FileCheck %s

!a = tensor<4x8xf32>
!b = tensor<8x6xf32>
!c = tensor<6xf32>
!p = tensor<4x6xf32>

// CHECK-LABEL: @alpha_scales_the_second_operand
// CHECK-SAME: (%[[A:[^:]+]]: {{[^%]+}}%[[B:[^:]+]]: {{[^%]+}}%[[C:[^:]+]]:
// CHECK-NEXT: %[[SUM:.+]] = "aten.addmm.default"(%[[C]], %[[A]], %[[B]]) {beta = 2 : i64
// CHECK-NEXT: return %[[SUM]]
func.func @alpha_scales_the_second_operand(%a: !a, %b: !b, %c: !c) -> !p {
  %product = "aten.mm.default"(%a, %b) : (!a, !b) -> !p
  %sum = "aten.add.Tensor"(%product, %c) {alpha = 2} : (!p, !c) -> !p
  return %sum : !p
}

// CHECK-LABEL: @product_with_two_users_stays
// CHECK-NEXT: "aten.mm.default"
// CHECK-NEXT: "aten.add.Tensor"
func.func @product_with_two_users_stays(%a: !a, %b: !b, %c: !c) -> (!p, !p) {
  %product = "aten.mm.default"(%a, %b) : (!a, !b) -> !p
  %sum = "aten.add.Tensor"(%product, %c) : (!p, !c) -> !p
  return %sum, %product : !p, !p
}

// CHECK-LABEL: @add_before_a_kernel_stays
// CHECK-NEXT: "aten.mm.default"
// CHECK-NEXT: "aten.add.Tensor"
func.func @add_before_a_kernel_stays(%a: !a, %b: !b, %c: !c) -> !p {
  %product = "aten.mm.default"(%a, %b) : (!a, !b) -> !p
  %sum = "aten.add.Tensor"(%product, %c) : (!p, !c) -> !p
  %relu = "aten.relu.default"(%sum) : (!p) -> !p
  return %relu : !p
}
