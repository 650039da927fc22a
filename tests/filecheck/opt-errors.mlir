// RUN: not fxmlir-opt %s --split-input-file --verify-diagnostics 2>&1 | FileCheck %s

// CHECK: opt-errors.mlir:7:8: error: unexpected error: 'fx.size' op yields !fx.int
// CHECK-NEXT: %y = "fx.size"
// CHECK-NEXT: ^
func.func @unexpected() {
  %y = "fx.size"() : () -> f32
  return
}

// -----

// CHECK: opt-errors.mlir:14:4: error: expected error "nothing is wrong" was not produced
// expected-error @below {{nothing is wrong}}
func.func private @valid()

// -----

// CHECK: opt-errors.mlir:23:8: error: unexpected error
// CHECK: error: expected error "yields" was not produced
// expected-error @+1 {{yields}}
func.func @on_another_line() {
  %y = "fx.size"() : () -> f32
  return
}
