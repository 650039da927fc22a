// RUN: fxmlir-opt %s --split-input-file --merge-axes | FileCheck %s

// CHECK-LABEL: @axes_that_step_together_merge
// CHECK: "kernel.load"({{.*}}) {at = "i1"}
// CHECK: axes = ["i1"], extents = [128], parallel = 1
func.func @axes_that_step_together_merge(%x: tensor<128xf32>, %y: tensor<128xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "16*i0 + i1"} : (tensor<128xf32>) -> f32
    "kernel.store"(%y, %a) {at = "16*i0 + i1"} : (tensor<128xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [8, 16], parallel = 2, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @rows_with_a_gap_do_not
// CHECK: axes = ["i0", "i1"], extents = [8, 16]
func.func @rows_with_a_gap_do_not(%x: tensor<160xf32>, %y: tensor<128xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "20*i0 + i1"} : (tensor<160xf32>) -> f32
    "kernel.store"(%y, %a) {at = "16*i0 + i1"} : (tensor<128xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [8, 16], parallel = 2, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @nor_does_a_reduced_axis_with_a_parallel_one
// CHECK: axes = ["i0", "r0"], extents = [4, 16]
func.func @nor_does_a_reduced_axis_with_a_parallel_one(%x: tensor<64xf32>, %y: tensor<4xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "16*i0 + r0"} : (tensor<64xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    "kernel.store"(%y, %s) {at = "i0"} : (tensor<4xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 16], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}
