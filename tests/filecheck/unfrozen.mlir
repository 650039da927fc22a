// RUN: fxmlir-opt %s --effects --fold-constants | FileCheck %s

!t = tensor<8xf32>

module attributes {fx.frozen = true, fx.unfrozen = ["adapter"]} {
// CHECK-LABEL: @only_the_frozen_weight_is_folded
// CHECK: "aten.exp.default"(%{{.+}}) {fx.weights_only}
// CHECK-NOT: fx.weights_only
func.func @only_the_frozen_weight_is_folded(%x: !t) -> !t {
  %base = "py.parameter"() {py.target = "base"} : () -> !t
  %adapter = "py.parameter"() {py.target = "adapter"} : () -> !t
  %exp = "aten.exp.default"(%base) : (!t) -> !t
  %sum = "aten.add.Tensor"(%exp, %adapter) : (!t, !t) -> !t
  %y = "aten.mul.Tensor"(%x, %sum) : (!t, !t) -> !t
  return %y : !t
}
}
