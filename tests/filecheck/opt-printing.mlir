// RUN: fxmlir-opt %s --effects --cse --mlir-print-ir-before-all --mlir-print-ir-after-all --mlir-timing -o %t 2>&1 | FileCheck %s --check-prefix=ALL
// RUN: fxmlir-opt %s --effects --cse --mlir-print-ir-after-change --mlir-print-debuginfo -o %t 2>&1 | FileCheck %s --check-prefix=CHANGE

// ALL: IR Dump Before effects
// ALL: IR Dump After effects
// ALL: IR Dump Before cse
// ALL-COUNT-2: "fx.exp"
// ALL: IR Dump After cse
// ALL: "fx.exp"
// ALL-NEXT: return
// ALL: Execution time report
// ALL: %) effects
// ALL-NEXT: %) cse
// ALL-NEXT: (100.0%) Total

// CHANGE-NOT: effects
// CHANGE: IR Dump After cse
// CHANGE: %act = "fx.exp"{{.*}} // model.py:14
// CHANGE-NEXT: return {{.*}} // opt-printing.mlir:23
func.func @f(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %a = "fx.exp"(%x) : (tensor<8xf32>) -> tensor<8xf32> loc("act"(callsite("src/model.py":14:0 at "main.py":3:0)))
  %b = "fx.exp"(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %a, %b : tensor<8xf32>, tensor<8xf32>
}
