// RUN: fxmlir-opt %s --split-input-file --effects --decompose --canonicalize --cse --fuse | FileCheck %s

!t = tensor<4x4xf32>

// CHECK-LABEL: @no_cycle_through_a_native_op
// CHECK-NEXT: %[[A:.+]] = call @[[FIRST:kernel_[0-9a-f]+]]
// CHECK-NEXT: %[[P:.+]] = "aten.mm.default"(%[[A]]
// CHECK-NEXT: call @{{.*}}(%[[P]], %[[A]]) {fx.boundary = ["a native op runs after its producer"]
// CHECK: func.func @[[FIRST]]
// CHECK-NEXT: "fx.read"
// CHECK-NEXT: "fx.tanh"
// CHECK-NEXT: "fx.materialize"
func.func @no_cycle_through_a_native_op(%x: !t) -> !t {
  %a = "aten.tanh.default"(%x) : (!t) -> !t
  %p = "aten.mm.default"(%a, %x) : (!t, !t) -> !t
  %y = "aten.mul.Tensor"(%p, %a) : (!t, !t) -> !t
  return %y : !t
}

// -----

!t = tensor<4x4xf32>

// CHECK-LABEL: @read_stays_before_the_write
// CHECK-NEXT: call @
// CHECK-NEXT: "aten.cumsum_.default"
// CHECK-NEXT: "fx.after"
// CHECK-NEXT: call @
func.func @read_stays_before_the_write(%x: !t) -> !t {
  %old = "aten.neg.default"(%x) : (!t) -> !t
  %w = "aten.cumsum_.default"(%x) {dim = 0, fx.writes = [0], fx.aliases = [0]} : (!t) -> !t
  %y = "aten.mul.Tensor"(%old, %x) : (!t, !t) -> !t
  return %y : !t
}

// -----

!t = tensor<4x4xf32>

// CHECK-LABEL: @equal_groups_share_a_function
// CHECK-NEXT: call @[[KERNEL:kernel_[0-9a-f]+]]
// CHECK-NEXT: "aten.mm.default"
// CHECK-NEXT: call @[[KERNEL]]
// CHECK: func.func @[[KERNEL]]
// CHECK-NOT: func.func
func.func @equal_groups_share_a_function(%x: !t) -> !t {
  %a = "aten.softmax.int"(%x) {dim = 1} : (!t) -> !t
  %p = "aten.mm.default"(%a, %x) : (!t, !t) -> !t
  %b = "aten.softmax.int"(%p) {dim = 1} : (!t) -> !t
  return %b : !t
}
