// RUN: fxmlir-opt %s --effects --fold-constants | FileCheck %s

!t = tensor<8xf32>

// CHECK-LABEL: @last_op_on_weights_is_marked
// CHECK: "aten.exp.default"(%{{.+}}) :
// CHECK-NEXT: "aten.neg.default"(%{{.+}}) {fx.weights_only}
// CHECK-NEXT: "aten.mul.Tensor"(%{{.+}}) {fx.identity}
func.func @last_op_on_weights_is_marked(%x: !t) -> !t {
  %w = "py.parameter"() {py.target = "w"} : () -> !t
  %exp = "aten.exp.default"(%w) : (!t) -> !t
  %neg = "aten.neg.default"(%exp) : (!t) -> !t
  %y = "aten.mul.Tensor"(%x, %neg) : (!t, !t) -> !t
  return %y : !t
}

// CHECK-LABEL: @buffer_that_the_graph_writes_is_no_constant
// CHECK-NOT: fx.weights_only
func.func @buffer_that_the_graph_writes_is_no_constant(%x: !t) -> !t {
  %b = "py.attribute"() {py.target = "b"} : () -> !t
  %exp = "aten.exp.default"(%b) : (!t) -> !t
  %y = "aten.mul.Tensor"(%x, %exp) : (!t, !t) -> !t
  %write = "aten.neg_.default"(%b) {fx.writes = [0], fx.aliases = [0]} : (!t) -> !t
  return %y : !t
}
