// RUN: fxmlir-opt %s --cse | FileCheck %s

!t = tensor<8xf32>

// CHECK-LABEL: @values_merge_and_distinct_tensors_do_not
// CHECK-NEXT: %[[Y:.+]] = "fx.exp"
// CHECK-NEXT: "fx.materialize"(%[[Y]]) {identity = "a"}
// CHECK-NEXT: "fx.materialize"(%[[Y]]) {identity = "b"}
func.func @values_merge_and_distinct_tensors_do_not(%x: !t) -> (!t, !t) {
  %0 = "fx.exp"(%x) : (!t) -> !t
  %1 = "fx.exp"(%x) : (!t) -> !t
  %a = "fx.materialize"(%0) {identity = "a"} : (!t) -> !t
  %b = "fx.materialize"(%1) {identity = "b"} : (!t) -> !t
  return %a, %b : !t, !t
}
