// RUN: fxmlir-opt %s --split-input-file --unroll-and-jam | FileCheck %s

// CHECK-LABEL: @a_transpose_takes_eight_rows_at_once
// CHECK: {at = "8*i0 + 64*i1"}
// CHECK: {at = "8*i0 + 64*i1 + 7"}
// CHECK: extents = [8, 64]
func.func @a_transpose_takes_eight_rows_at_once(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0 + 64*i1"} : (tensor<4096xf32>) -> f32
    "kernel.store"(%y, %a) {at = "64*i0 + i1"} : (tensor<4096xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [64, 64], parallel = 2, phase = 0, style = "tiled"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @but_not_on_a_gpu
// CHECK: extents = [64, 64]
func.func @but_not_on_a_gpu(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "gpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0 + 64*i1"} : (tensor<4096xf32>) -> f32
    "kernel.store"(%y, %a) {at = "64*i0 + i1"} : (tensor<4096xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [64, 64], parallel = 2, phase = 0, style = "tiled"} : () -> ()
  return
}
