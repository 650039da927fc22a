// RUN: fxmlir-opt %s --split-input-file --effects --form-tables | FileCheck %s
// RUN: fxmlir-opt %s --split-input-file --effects --form-tables --decompose --canonicalize --cse --fuse | FileCheck %s --check-prefix=FUSED
// RUN: fxmlir-opt %s --split-input-file --effects --form-tables --decompose --canonicalize --cse --fuse --lower-to-loops | FileCheck %s --check-prefix=LOOPS

!a = tensor<2x3xf32>
!b = tensor<40xf32>
!s = tensor<f32>

// CHECK-LABEL: @tensors_of_any_shape_are_rows(
// CHECK-NEXT: "graph.for_each"
// CHECK-SAME: callee = @tensors_of_any_shape_are_rows_row0, fx.writes = [0, 2, 3, 4, 5, 6, 7, 8]
// CHECK-SAME: rows = {{\[}}[0, 1], [2, 1], [3, 1],
// CHECK-SAME: sizes = [6, 40, 6, 40, 6, 40, 6, 40]
// CHECK-NEXT: return
// CHECK: func.func @tensors_of_any_shape_are_rows_row0(%{{.*}}: tensor<?xf32, {sizes = ["t0"]}>, %{{.*}}: tensor<f32>)
// CHECK-NEXT: "aten.mul_.Tensor"
// CHECK-NEXT: return

// FUSED-LABEL: @tensors_of_any_shape_are_rows(
// FUSED-NEXT: "graph.call"
// FUSED-SAME: fx.replaces = ["mul0", "mul1", "mul2", "mul3", "mul4", "mul5", "mul6", "mul7"]
// FUSED-NOT: fx.row
// FUSED: func.func @kernel_
// FUSED-SAME: fx.call_type = (tensor<f32>, tensor<2x3xf32>, tensor<40xf32>,
// FUSED-SAME: fx.table = {rows = {{\[}}[1, 0], [2, 0],
// FUSED: "fx.mul"
// FUSED-NOT: "fx.mul"

// LOOPS-LABEL: @tensors_of_any_shape_are_rows(
// LOOPS: "kernel.nest"
// LOOPS: extents = ["t0"]
// LOOPS-SAME: table = {buffers = {{.*}}, sizes = [6, 40, 6, 40, 6, 40, 6, 40]}
// LOOPS-NOT: "kernel.nest"
module attributes {fx.inputs_are_guarded = true, fx.inputs_may_be_apart = true} {
func.func @tensors_of_any_shape_are_rows(%x0: !a, %x1: !b, %x2: !a, %x3: !b, %x4: !a, %x5: !b, %x6: !a, %x7: !b, %lr: !s) {
  %y0 = "aten.mul_.Tensor"(%x0, %lr) {fx.aliases = [0], fx.node = "mul0", fx.writes = [0]} : (!a, !s) -> !a
  %y1 = "aten.mul_.Tensor"(%x1, %lr) {fx.aliases = [0], fx.node = "mul1", fx.writes = [0]} : (!b, !s) -> !b
  %y2 = "aten.mul_.Tensor"(%x2, %lr) {fx.aliases = [0], fx.node = "mul2", fx.writes = [0]} : (!a, !s) -> !a
  %y3 = "aten.mul_.Tensor"(%x3, %lr) {fx.aliases = [0], fx.node = "mul3", fx.writes = [0]} : (!b, !s) -> !b
  %y4 = "aten.mul_.Tensor"(%x4, %lr) {fx.aliases = [0], fx.node = "mul4", fx.writes = [0]} : (!a, !s) -> !a
  %y5 = "aten.mul_.Tensor"(%x5, %lr) {fx.aliases = [0], fx.node = "mul5", fx.writes = [0]} : (!b, !s) -> !b
  %y6 = "aten.mul_.Tensor"(%x6, %lr) {fx.aliases = [0], fx.node = "mul6", fx.writes = [0]} : (!a, !s) -> !a
  %y7 = "aten.mul_.Tensor"(%x7, %lr) {fx.aliases = [0], fx.node = "mul7", fx.writes = [0]} : (!b, !s) -> !b
  return
}
}

// -----

!a = tensor<2x3xf32>
!b = tensor<40xf32>
!s = tensor<f32>

// CHECK-LABEL: @a_few_tensors_stay
// CHECK-NOT: graph.for_each
// FUSED-LABEL: @a_few_tensors_stay
// LOOPS-LABEL: @a_few_tensors_stay
module attributes {fx.inputs_are_guarded = true, fx.inputs_may_be_apart = true} {
func.func @a_few_tensors_stay(%x0: !a, %x1: !b, %x2: !a, %x3: !b, %x4: !a, %x5: !b, %x6: !a, %lr: !s) {
  %y0 = "aten.mul_.Tensor"(%x0, %lr) {fx.aliases = [0], fx.node = "mul0", fx.writes = [0]} : (!a, !s) -> !a
  %y1 = "aten.mul_.Tensor"(%x1, %lr) {fx.aliases = [0], fx.node = "mul1", fx.writes = [0]} : (!b, !s) -> !b
  %y2 = "aten.mul_.Tensor"(%x2, %lr) {fx.aliases = [0], fx.node = "mul2", fx.writes = [0]} : (!a, !s) -> !a
  %y3 = "aten.mul_.Tensor"(%x3, %lr) {fx.aliases = [0], fx.node = "mul3", fx.writes = [0]} : (!b, !s) -> !b
  %y4 = "aten.mul_.Tensor"(%x4, %lr) {fx.aliases = [0], fx.node = "mul4", fx.writes = [0]} : (!a, !s) -> !a
  %y5 = "aten.mul_.Tensor"(%x5, %lr) {fx.aliases = [0], fx.node = "mul5", fx.writes = [0]} : (!b, !s) -> !b
  %y6 = "aten.mul_.Tensor"(%x6, %lr) {fx.aliases = [0], fx.node = "mul6", fx.writes = [0]} : (!a, !s) -> !a
  return
}
}

// -----

!a = tensor<2x3xf32>
!b = tensor<40xf32>
!s = tensor<f32>

// CHECK-LABEL: @tensors_that_may_overlap_stay
// CHECK-NOT: graph.for_each
func.func @tensors_that_may_overlap_stay(%x0: !a, %x1: !b, %x2: !a, %x3: !b, %x4: !a, %x5: !b, %x6: !a, %x7: !b, %lr: !s) {
  %y0 = "aten.mul_.Tensor"(%x0, %lr) {fx.aliases = [0], fx.node = "mul0", fx.writes = [0]} : (!a, !s) -> !a
  %y1 = "aten.mul_.Tensor"(%x1, %lr) {fx.aliases = [0], fx.node = "mul1", fx.writes = [0]} : (!b, !s) -> !b
  %y2 = "aten.mul_.Tensor"(%x2, %lr) {fx.aliases = [0], fx.node = "mul2", fx.writes = [0]} : (!a, !s) -> !a
  %y3 = "aten.mul_.Tensor"(%x3, %lr) {fx.aliases = [0], fx.node = "mul3", fx.writes = [0]} : (!b, !s) -> !b
  %y4 = "aten.mul_.Tensor"(%x4, %lr) {fx.aliases = [0], fx.node = "mul4", fx.writes = [0]} : (!a, !s) -> !a
  %y5 = "aten.mul_.Tensor"(%x5, %lr) {fx.aliases = [0], fx.node = "mul5", fx.writes = [0]} : (!b, !s) -> !b
  %y6 = "aten.mul_.Tensor"(%x6, %lr) {fx.aliases = [0], fx.node = "mul6", fx.writes = [0]} : (!a, !s) -> !a
  %y7 = "aten.mul_.Tensor"(%x7, %lr) {fx.aliases = [0], fx.node = "mul7", fx.writes = [0]} : (!b, !s) -> !b
  return
}
