// RUN: fxmlir-opt %s --split-input-file --decompose | FileCheck %s

!h = tensor<8xbf16>

// CHECK-LABEL: @each_op_rounds
// CHECK: "fx.cast"({{.*}}) -> tensor<8xf32>
// CHECK: %[[SUM:.+]] = "fx.add"
// CHECK-NEXT: %[[ROUNDED:.+]] = "fx.cast"(%[[SUM]]) {implicit = true} : (tensor<8xf32>) -> tensor<8xbf16>
// CHECK-NEXT: "fx.materialize"(%[[ROUNDED]])
func.func @each_op_rounds(%x: !h) -> !h {
  %y = "aten.add.Tensor"(%x, %x) : (!h, !h) -> !h
  return %y : !h
}

// CHECK-LABEL: @long_tail_is_traced
// CHECK: "fx.tanh"
// CHECK-NOT: aten.mish
func.func @long_tail_is_traced(%x: !h) -> !h {
  %y = "aten.mish.default"(%x) : (!h) -> !h
  return %y : !h
}

// -----

!m = tensor<4x4xf32>
!mt = tensor<4x4xf32, {strides = [1, 4]}>

// CHECK-LABEL: @view_stays_for_its_native_user
// CHECK-DAG: "fx.permute"
// CHECK-DAG: %[[VIEW:.+]] = "aten.t.default"
// CHECK: "aten.mm.default"(%[[VIEW]], {{.*}}fx.reason = "matrix product
func.func @view_stays_for_its_native_user(%x: !m) -> (!m, !mt) {
  %t = "aten.t.default"(%x) {fx.aliases = [0]} : (!m) -> !mt
  %product = "aten.mm.default"(%t, %x) : (!mt, !m) -> !m
  %y = "aten.exp.default"(%t) : (!mt) -> !mt
  return %product, %y : !m, !mt
}

// CHECK-LABEL: @stale_type_stays_native
// CHECK: fx.reason = "gives float32[4, 4] where its type says float32[8]"
func.func @stale_type_stays_native(%x: !m) -> tensor<8xf32> {
  %y = "aten.exp.default"(%x) : (!m) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// CHECK-LABEL: @bypassed
// CHECK: "aten.exp.default"{{.*}}fx.reason = "is in bypass_ops"
module attributes {fx.bypass_ops = ["aten.exp"]} {
  func.func @bypassed(%x: tensor<8xf32>) -> tensor<8xf32> {
    %y = "aten.exp.default"(%x) : (tensor<8xf32>) -> tensor<8xf32>
    return %y : tensor<8xf32>
  }
}
