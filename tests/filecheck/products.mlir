// RUN: fxmlir-opt %s --effects --decompose=products=fused --canonicalize --cse --fuse --schedule | FileCheck %s
// RUN: fxmlir-opt %s --effects --decompose | FileCheck %s --check-prefix=NATIVE

!x = tensor<2x64xf32>
!w = tensor<48x64xf32>
!y = tensor<2x48xf32>

// NATIVE: "aten.linear.default"{{.*}}fx.reason = "matrix product

// The left operand is computed once, in a part of its own, and what follows shares the product's.
// CHECK-LABEL: @graph
// CHECK-NEXT: graph.call
// CHECK-NEXT: return
// CHECK: fx.exp
// CHECK-NEXT: %[[SCRATCH:.+]] = "fx.materialize"
// CHECK: "fx.read"(%[[SCRATCH]])
// CHECK: fx.contract
// CHECK: fx.neg
// CHECK-NEXT: "fx.materialize"{{.*}}part = 1

// CHECK: kernel.roles = ["in", "in", "out", "scratch"]
// CHECK: math.exp
// CHECK: phase = 0
// CHECK: "kernel.reduce"{{.*}}dot = "single"
// CHECK: arith.negf
// CHECK: phase = 1
func.func @graph(%x: !x, %w: !w) -> !y {
  %left = "aten.exp.default"(%x) : (!x) -> !x
  %y = "aten.linear.default"(%left, %w) : (!x, !w) -> !y
  %z = "aten.neg.default"(%y) : (!y) -> !y
  return %z : !y
}
